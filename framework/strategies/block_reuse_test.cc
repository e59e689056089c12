// The CPU's large blocks are used again, and never by two tensors at once.

#include "lockstep/framework/strategies/internal/block_reuse.h"

#include <sys/mman.h>

#include <random>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using lockstep::internal::ScopedBlockReuse;

TEST(BlockReuse, KeepsLargeBlocksWithinItsBoundAndGivesThemBack) {
  const auto is_mapped = [](void* data) { return ::msync(data, 1, MS_ASYNC) == 0; };
  const auto address_of = [](int64_t mebibytes) {
    return at::empty({mebibytes << 20}, at::kByte).fill_(7).data_ptr();
  };
  at::Tensor survivor;
  void* kept = nullptr;
  {
    const ScopedBlockReuse reuse;
    void* first = address_of(8);
    kept = address_of(2);
    EXPECT_TRUE(is_mapped(first) && is_mapped(kept));
    // Memory that is fresh from the system would hold zeros.
    survivor = at::empty({8 << 20}, at::kByte);
    EXPECT_EQ(survivor[-1].item<int>(), 7);
  }
  EXPECT_FALSE(is_mapped(kept));
  EXPECT_EQ(survivor[0].item<int>(), 7);
}

/// Whether a new block begins with what a freed one held. glibc maps blocks of over 32 MiB afresh.
bool is_reused(int64_t first_mebibytes, int64_t next_mebibytes) {
  at::empty({first_mebibytes << 20}, at::kByte)[0].fill_(7);
  return at::empty({next_mebibytes << 20}, at::kByte)[0].item<int>() == 7;
}

TEST(BlockReuse, ResizesABlockThatItCouldNotKeep) {
  const ScopedBlockReuse reuse;
  EXPECT_TRUE(is_reused(40, 50));
  EXPECT_TRUE(is_reused(50, 36));
}

TEST(BlockReuse, LastsAsLongAsDdpOnTheCpu) {
  NiceMock<MockHost> host;
  nn::Linear net(2, 2);
  {
    const DistributedDataParallel ddp(*net, {host.init_process_group({.world_size = 2}), at::kCPU});
    EXPECT_TRUE(is_reused(40, 40));
  }
  EXPECT_FALSE(is_reused(40, 40));
}

TEST(BlockReuse, TensorsOfAnySizeKeepTheirValues) {
  const ScopedBlockReuse reuse;
  std::mt19937 random(1);
  std::array<std::pair<at::Tensor, int>, 4> live;
  for (int round = 0; round < 100; ++round) {
    auto& [tensor, value] = live[random() % live.size()];
    if (tensor.defined()) ASSERT_EQ(tensor.ne(value).count_nonzero().item<int64_t>(), 0) << round;
    tensor.reset();
    const auto halves = static_cast<int64_t>(1 + random() % 6);
    const auto odd = static_cast<int64_t>(random() % 2);
    value = round;
    tensor = at::full({(halves << 19) + odd}, value, at::kByte);
  }
}

TEST(BlockReuse, ARequestThatCannotBeMetFailsAsWithoutIt) {
  const ScopedBlockReuse reuse;
  EXPECT_THROW(at::empty({int64_t{1} << 60}, at::kByte), c10::Error);
  EXPECT_TRUE(is_reused(40, 50));
}

}  // namespace
}  // namespace lockstep::test
