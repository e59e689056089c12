// Which samples a rank sees in an epoch. The order is that of PyTorch's DistributedSampler.
#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

/// One rank's part of one epoch.
struct Shard {
  int rank = 0;
  int world_size = 1;
  int64_t epoch = 0;
};

/// What becomes of the samples that do not divide evenly among the ranks.
enum class Remainder {
  kPad,   ///< Samples from the start are repeated, so that training ranks take equal steps.
  kDrop,  ///< They are left out.
  kKeep,  ///< The first ranks get one more, so that evaluation sees each sample exactly once.
};

struct SamplerOptions {
  bool shuffle = false;
  uint64_t seed = 0;  ///< Must be the same on every rank.
  Remainder remainder = Remainder::kPad;
  /// How many samples of the epoch's order all ranks together have seen already.
  int64_t skip = 0;
};

/// The indices for one rank, out of a dataset of `size` samples.
std::vector<int64_t> sample_indices(int64_t size, const Shard& shard,
                                    const SamplerOptions& options);

}  // namespace lockstep
