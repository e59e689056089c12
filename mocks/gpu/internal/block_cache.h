// The books of PyTorch's caching allocator, with its default settings: which segments it has taken
// from the driver, and how they are cut into blocks. No memory is behind them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

namespace lockstep::test::gpu_internal {

/// What a tensor is charged: its bytes, or under the caching allocator those of its block.
struct Charge {
  int64_t bytes = 0;
  int64_t address = 0;
};

/// A block is only ever used on the stream that its segment was taken for.
class BlockCache {
 public:
  /// The smallest free block that fits, if there is one. `bytes` must be above 0.
  std::optional<Charge> take(int64_t bytes, const void* stream);
  void give_back(const Charge& block);

  /// How much to ask the driver for, where no block fits.
  static int64_t segment_for(int64_t bytes);
  /// Adds that much, as one free block.
  void add_segment_for(int64_t bytes, const void* stream);
  /// Drops the segments of which nothing is in use, and returns their bytes.
  int64_t drop_free_segments();

 private:
  using Pool = std::pair<uintptr_t, bool>;  ///< A stream, and whether it is for small blocks.
  struct Block {
    Pool pool;
    int64_t bytes;
    int64_t segment_bytes;
    bool starts_segment;
    bool is_free;
  };
  using Blocks = std::map<int64_t, Block>;  ///< By address.
  using FreeKey = std::tuple<Pool, int64_t, int64_t>;

  static Pool pool_of(int64_t bytes, const void* stream);
  static FreeKey key_of(Blocks::const_iterator block) {
    return {block->second.pool, block->second.bytes, block->first};
  }

  Blocks blocks_;
  std::set<FreeKey> free_;
  int64_t next_address_ = 0;
};

}  // namespace lockstep::test::gpu_internal
