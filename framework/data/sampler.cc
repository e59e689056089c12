#include "lockstep/framework/data/sampler.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"

namespace lockstep {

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
    const uint64_t seed = options.seed + shard.epoch;
    const at::Tensor order = current_host().same_on_every_rank(
        fmt::format("order of {} by {}", size, seed),
        [&] { return at::randperm(size, at::detail::createCPUGenerator(seed), at::kLong); });
    const auto* shuffled = order.data_ptr<int64_t>();
    for (int64_t& index : indices) index = shuffled[index];
  }
  return indices;
}

}  // namespace lockstep
