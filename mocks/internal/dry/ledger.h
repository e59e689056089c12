// What a dry run's memory is for, so that its peak can be taken apart. That is often known only
// after the memory has been allocated, as for a gradient.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/internal/dry/tape.h"

namespace lockstep::test::internal {

enum class Holding : uint8_t { kWeights, kGradients, kOptimizerState, kActivations, kBuffers };

/// Of one GPU.
struct MemoryPeak {
  int64_t allocated_bytes = 0;
  int64_t reserved_bytes = 0;
  int64_t needed_bytes = 0;  ///< With what no allocator counts.
  StepPhase phase = StepPhase::kSetup;
  std::string_view operator_name;             ///< That allocated last, or ran last before that.
  std::array<int64_t, 5> bytes_by_holding{};  ///< They add up to `allocated_bytes`.
};

class MemoryLedger {
 public:
  using Line = size_t;

  /// After the GPU has been charged.
  Line open(const gpu_internal::Context& gpu, int64_t bytes, Holding holding);
  void close(Line line) { lines_[line].closed_before = lines_.size(); }
  void reclassify(Line line, Holding holding) { lines_[line].holding = holding; }

  /// The next line's number.
  Line end() const { return lines_.size(); }
  /// For the lines from `first` on that are still open.
  void reclassify_since(Line first, Holding holding);

  void note_peak(const gpu_internal::Context& gpu, StepPhase phase, std::string_view operator_name);
  std::vector<MemoryPeak> peaks() const;

 private:
  struct Entry {
    int64_t bytes;
    Line closed_before = SIZE_MAX;
    c10::DeviceIndex gpu;
    Holding holding;
  };
  struct Peak {
    MemoryPeak facts;
    const gpu_internal::Context* gpu = nullptr;
    Line lines = 0;  ///< How many there were.
  };

  std::deque<Entry> lines_;
  std::map<c10::DeviceIndex, Peak> peaks_;
};

}  // namespace lockstep::test::internal
