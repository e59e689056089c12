#include "lockstep/mocks/gpu/internal/block_cache.h"

namespace lockstep::test::gpu_internal {
namespace {

// From c10/core/AllocatorConfig.h.
constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kSmallestBlock = 512;
constexpr int64_t kLargestSmallBlock = kMebibyte;
constexpr int64_t kSmallSegment = 2 * kMebibyte;
constexpr int64_t kSharedSegment = 20 * kMebibyte;
constexpr int64_t kSmallestLoneBlock = 10 * kMebibyte;

int64_t next_multiple(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

BlockCache::Pool BlockCache::pool_of(int64_t bytes, const void* stream) {
  return {reinterpret_cast<uintptr_t>(stream), bytes <= kLargestSmallBlock};
}

std::optional<Charge> BlockCache::take(int64_t bytes, const void* stream) {
  bytes = next_multiple(bytes, kSmallestBlock);
  const Pool pool = pool_of(bytes, stream);
  const auto fitting = free_.lower_bound({pool, bytes, 0});
  if (fitting == free_.end() || std::get<Pool>(*fitting) != pool) return std::nullopt;
  const auto found = blocks_.find(std::get<2>(*fitting));
  free_.erase(fitting);
  auto& [address, block] = *found;
  const int64_t rest = block.bytes - bytes;
  if (pool.second ? rest >= kSmallestBlock : rest > kLargestSmallBlock) {
    const Block remainder{pool, rest, block.segment_bytes, false, true};
    free_.insert(key_of(blocks_.emplace_hint(std::next(found), address + bytes, remainder)));
    block.bytes = bytes;
  }
  block.is_free = false;
  return Charge{block.bytes, address};
}

void BlockCache::give_back(const Charge& block) {
  auto freed = blocks_.find(block.address);
  freed->second.is_free = true;
  const auto next = std::next(freed);
  if (next != blocks_.end() && next->second.is_free && !next->second.starts_segment) {
    free_.erase(key_of(next));
    freed->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (!freed->second.starts_segment && std::prev(freed)->second.is_free) {
    const auto previous = std::prev(freed);
    free_.erase(key_of(previous));
    previous->second.bytes += freed->second.bytes;
    blocks_.erase(std::exchange(freed, previous));
  }
  free_.insert(key_of(freed));
}

int64_t BlockCache::segment_for(int64_t bytes) {
  bytes = next_multiple(bytes, kSmallestBlock);
  if (bytes <= kLargestSmallBlock) return kSmallSegment;
  return bytes < kSmallestLoneBlock ? kSharedSegment : next_multiple(bytes, kSmallSegment);
}

void BlockCache::add_segment_for(int64_t bytes, const void* stream) {
  const int64_t length = segment_for(bytes);
  const Block whole{pool_of(bytes, stream), length, length, true, true};
  free_.insert(key_of(blocks_.emplace_hint(blocks_.end(), next_address_, whole)));
  next_address_ += length;
}

int64_t BlockCache::drop_free_segments() {
  int64_t dropped = 0;
  std::erase_if(free_, [&](const FreeKey& key) {
    const auto block = blocks_.find(std::get<2>(key));
    if (block->second.bytes < block->second.segment_bytes) return false;
    dropped += block->second.bytes;
    blocks_.erase(block);
    return true;
  });
  return dropped;
}

}  // namespace lockstep::test::gpu_internal
