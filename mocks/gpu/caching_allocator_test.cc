// The figures are those of c10/core/AllocatorConfig.h and c10/cuda/CUDACachingAllocator.cpp.

#include <random>

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>

#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

class CachingAllocator : public ::testing::Test {
 protected:
  static at::Tensor take(int64_t bytes) {
    return at::empty({bytes}, at::dtype(at::kByte).device(at::kCUDA));
  }
  std::pair<int64_t, int64_t> held() const {
    return {process->usage(0).allocated_bytes, process->usage(0).reserved_bytes};
  }

  const std::shared_ptr<GpuProcess> process = std::make_shared<GpuProcess>(
      std::make_shared<GpuNode>(
          GpuNodeOptions{.gpus = 1, .memory_bytes = 100 * kMiB, .allocator = {.caching = true}}),
      GpuProcessOptions{});
  const ScopedGpuProcess scope{process};
};

TEST_F(CachingAllocator, RoundsBlocksAndSegmentsAsPyTorchDoes) {
  for (const auto& [bytes, allocated, reserved] : std::vector<std::array<int64_t, 3>>{
           {0, 0, 0},
           {40, 512, 2 * kMiB},
           {kMiB, kMiB, 2 * kMiB},
           {kMiB + 1, kMiB + 512, 20 * kMiB},
           {10 * kMiB + 1, 10 * kMiB + 512, 12 * kMiB},
           {11 * kMiB, 12 * kMiB, 12 * kMiB}}) {  // A rest of 1 MiB is not split off.
    c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
    const at::Tensor tensor = take(bytes);
    EXPECT_EQ(held(), std::pair(allocated, reserved)) << bytes;
  }
}

TEST_F(CachingAllocator, ReusesAFreedBlockOnlyOnItsOwnStream) {
  take(30 * kMiB);
  take(24 * kMiB);
  EXPECT_EQ(held(), std::pair(int64_t{0}, 30 * kMiB));
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const c10::StreamGuard other(cuda.getStreamFromGlobalPool({c10::kCUDA, 0}));
  take(24 * kMiB);
  EXPECT_EQ(held().second, 54 * kMiB);
}

TEST_F(CachingAllocator, GivesBackFreeSegmentsButNotThoseThatArePartlyUsed) {
  take(60 * kMiB);
  at::Tensor pinning = take(2 * kMiB);
  EXPECT_THAT([] { take(70 * kMiB); },
              ThrowsWith<c10::OutOfMemoryError>("holds 60.00 MiB (2.00 MiB of it in tensors)"));
  pinning.reset();
  const at::Tensor large = take(70 * kMiB);
  EXPECT_EQ(held(), std::pair(70 * kMiB, 70 * kMiB));
}

TEST_F(CachingAllocator, GivesCublasAWorkspaceForEachPass) {
  {
    const at::Tensor matrix = at::ones({2, 2}, at::kCUDA).requires_grad_();
    matrix.mm(matrix).mm(matrix).sum().backward();
  }
  EXPECT_EQ(held().first, 2 * 8'519'680);
}

TEST_F(CachingAllocator, EndsWithNothingWhateverTheOrder) {
  std::mt19937 random(7);
  std::vector<at::Tensor> tensors(8);
  for (int i = 0; i < 2000; ++i) {
    at::Tensor& slot = tensors[random() % tensors.size()];
    slot = take(static_cast<int64_t>(random() % (1U << (random() % 22))));
    int64_t asked = 0;
    for (const at::Tensor& each : tensors) asked += each.defined() ? each.numel() : 0;
    ASSERT_LE(asked, held().first);
    ASSERT_LE(held().first, held().second);
  }
  tensors.clear();
  c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
  EXPECT_EQ(held(), std::pair(int64_t{0}, int64_t{0}));
}

}  // namespace
}  // namespace lockstep::test
