#include "lockstep/framework/data/sampler.h"

#include <algorithm>
#include <mutex>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep {

namespace {

// Simulated ranks share a process, and each making the same permutation would be quadratic.
at::Tensor permutation(int64_t size, uint64_t seed, bool remember) {
  const auto make = [&] {
    return at::randperm(size, at::detail::createCPUGenerator(seed), at::kLong);
  };
  if (!remember) return make();
  static std::mutex mutex;
  static auto* const last = new std::pair<uint64_t, at::Tensor>;
  const std::scoped_lock lock(mutex);
  if (!last->second.defined() || last->first != seed || last->second.numel() != size)
    *last = {seed, make()};
  return last->second;
}

}  // namespace

std::vector<int64_t> sample_indices(int64_t size, const Shard& shard,
                                    const SamplerOptions& options) {
  if (shard.rank < 0 || shard.rank >= shard.world_size) {
    throw MisconfigurationError(
        fmt::format("Rank {} does not exist in a world of size {}.", shard.rank, shard.world_size));
  }
  const int64_t left_over = std::max<int64_t>(size - options.skip, 0) % shard.world_size;
  int64_t end = size;
  if (left_over > 0 && options.remainder == Remainder::kPad) end += shard.world_size - left_over;
  if (options.remainder == Remainder::kDrop) end -= left_over;

  std::vector<int64_t> indices;
  for (int64_t at = options.skip + shard.rank; at < end; at += shard.world_size) {
    indices.push_back(at % size);
  }
  if (options.shuffle) {
    constexpr int kManyRanks = 32;
    constexpr int64_t kMostToRemember = 1 << 24;  // 128 MiB, which a real rank keeps for nothing.
    const at::Tensor order = permutation(size, options.seed + shard.epoch,
                                         shard.world_size >= kManyRanks && size <= kMostToRemember);
    const auto* shuffled = order.data_ptr<int64_t>();
    for (int64_t& index : indices) index = shuffled[index];
  }
  return indices;
}

}  // namespace lockstep
