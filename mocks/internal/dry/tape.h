// What one rank gives its GPUs to do in a step, and in what order. It says how much work there is,
// and not how long that takes, so one tape serves for any GPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::test::internal {

enum class StepPhase : uint8_t { kSetup, kForward, kBackward, kRecompute, kOptimizer };

struct KernelWork {
  enum class Kind : uint8_t { kProduct, kAttention, kMemory, kHostCopy };

  Kind kind = Kind::kMemory;
  uint8_t element_bytes = 0;  ///< Of the numbers that it multiplies.
  double flops = 0;
  /// As MFU counts them: all of attention's scores, and nothing twice.
  double model_flops = 0;
  double bytes = 0;  ///< Read and written.
};

struct TapedKernel {
  std::string_view name;
  KernelWork work;
  StepPhase phase = StepPhase::kSetup;
  int64_t allocated_bytes = 0;  ///< On its GPU, with its results.
};

struct TapedCollective {
  enum class Pattern : uint8_t {
    kSpread,    ///< Each rank sends or gets the others' shares once, as in an all-gather.
    kReduce,    ///< An all-reduce.
    kTransfer,  ///< From one rank to one other.
  };

  std::string_view name;
  std::string purpose;
  Pattern pattern = Pattern::kSpread;
  double bytes = 0;  ///< Of all shares together.
  int ranks = 1;
  int nodes = 1;
  /// If other ranks that are run take part: a number that they all have for the group, and how many
  /// they are with this one.
  int meeting = -1;
  int attendees = 1;
};

struct Tape {
  struct Entry {
    enum class Type : uint8_t { kKernel, kCollective, kWait, kHostWait };

    Type type;
    uint16_t stream = 0;
    uint16_t other = 0;  ///< The stream that is waited for.
    /// Into `kernels` or `collectives`. For a wait, how many of the other stream's latest pieces of
    /// work it leaves out.
    int32_t index = 0;
  };
  struct Stream {
    int gpu = 0;
    bool is_backends = false;
  };

  std::vector<Stream> streams;  ///< The first is the default stream of the rank's own GPU.
  std::vector<TapedKernel> kernels;
  std::vector<TapedCollective> collectives;
  std::vector<Entry> entries;
  /// For each batch, the entries at which it and then each of its further microbatches begin.
  std::vector<std::vector<size_t>> batches;
};

}  // namespace lockstep::test::internal
