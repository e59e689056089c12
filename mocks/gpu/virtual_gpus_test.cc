// Devices, memory, threads and processes.

#include "lockstep/mocks/gpu/virtual_gpus.h"

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include <ATen/DeviceAccelerator.h>
#include <torch/torch.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using std::string_literals::operator""s;

std::shared_ptr<GpuNode> small_node() {
  return std::make_shared<GpuNode>(
      GpuNodeOptions{.host_name = "node7", .gpus = 4, .memory_bytes = 1000});
}

std::shared_ptr<GpuProcess> process_seeing(const std::string& value,
                                           std::shared_ptr<GpuNode> node = small_node()) {
  return std::make_shared<GpuProcess>(
      std::move(node), GpuProcessOptions{.visible_devices = [value] { return value; }});
}

torch::Tensor bytes_on(c10::Device device, int64_t count) {
  return torch::empty({count}, torch::dtype(torch::kByte).device(device));
}

TEST(Devices, AThreadOutsideAnyProcessSeesNone) {
  EXPECT_FALSE(torch::cuda::is_available());
  EXPECT_EQ(torch::cuda::device_count(), 0);
  EXPECT_THAT([] { torch::ones({1}, "cuda"); }, ThrowsWith("belongs to no simulated process"));
}

TEST(Devices, IndicesGoThroughTheCgroupAndThenTheVariable) {
  const auto process = std::make_shared<GpuProcess>(
      small_node(),
      GpuProcessOptions{.accessible = {{3, 1, 2}}, .visible_devices = [] { return "2,0"; }});
  const ScopedGpuProcess scope(process);
  EXPECT_EQ(torch::cuda::device_count(), 2);
  EXPECT_EQ(process->physical(0), 3);
  EXPECT_EQ(process->physical(1), 1);
}

TEST(Devices, TheVariableIsReadOnceWhenFirstNeeded) {
  std::string value = "0";
  const auto process = std::make_shared<GpuProcess>(
      small_node(), GpuProcessOptions{.visible_devices = [&] { return value; }});
  const ScopedGpuProcess scope(process);
  EXPECT_THAT(process->touched(), IsEmpty());
  EXPECT_EQ(process->peak_bytes(), 0);
  value = "0,1";
  EXPECT_EQ(torch::cuda::device_count(), 2);
  value = "0,1,2";
  EXPECT_EQ(torch::cuda::device_count(), 2);
}

TEST(Devices, AnInvalidOrdinalNamesWhatTheProcessSees) {
  const ScopedGpuProcess scope(process_seeing("1,3"));
  const auto refused = ThrowsWith(
      "invalid device ordinal. cuda:2 was asked for, but this process sees 2 of the 4 GPUs of "
      "node7 (CUDA_VISIBLE_DEVICES is \"1,3\")");
  EXPECT_THAT([] { torch::ones({1}).to("cuda:2"); }, refused);
  EXPECT_THAT([] { const c10::DeviceGuard guard(c10::Device("cuda:2")); }, refused);
  const ScopedGpuProcess blind(process_seeing(""));
  EXPECT_THAT([] { torch::ones({1}, "cuda"); }, ThrowsWith("no CUDA-capable device"));
}

TEST(Devices, ImpossibleOptionsAreRefused) {
  EXPECT_THAT([] { GpuNode({.gpus = 65}); }, ThrowsWith<MisconfigurationError>("0 to 64"));
  EXPECT_THAT([] { GpuNode({.memory_bytes = -1}); }, ThrowsWith<MisconfigurationError>("negative"));
  EXPECT_THAT([] { GpuProcess(small_node(), {.accessible = std::vector{4}}); },
              ThrowsWith<MisconfigurationError>("GPU 4, but node7 has 4"));
}

TEST(Devices, OnlyAllocatingOrAskingToTouchesAGpu) {
  std::vector<int> reported;
  const auto process = std::make_shared<GpuProcess>(
      small_node(), GpuProcessOptions{.visible_devices = [] { return "3,2,1"; },
                                      .on_first_touch = [&](int gpu) { reported.push_back(gpu); }});
  const ScopedGpuProcess scope(process);
  torch::manual_seed(1);
  const c10::DeviceGuard guard(c10::Device("cuda:1"));
  EXPECT_EQ(process->usage(2).total_bytes, 1000);
  EXPECT_THAT(process->touched(), IsEmpty());

  torch::ones({2}, torch::device("cuda:0"s).requires_grad(true)).sum().backward();
  process->touch(2);
  process->touch(0);
  EXPECT_THAT(reported, ElementsAre(3, 1));
  EXPECT_THAT(process->touched(), ElementsAre(1, 3));
}

TEST(Devices, TheCurrentOneBelongsToTheThreadAndTheScope) {
  const auto process = process_seeing("0,1,2");
  const ScopedGpuProcess scope(process);
  at::accelerator::setDeviceIndex(2);
  std::thread([&] {
    const ScopedGpuProcess other(process);
    EXPECT_EQ(torch::ones({1}, "cuda").device().index(), 0);
    at::accelerator::setDeviceIndex(1);
  }).join();
  {
    const ScopedGpuProcess nested(process_seeing("3"));
    EXPECT_EQ(torch::ones({1}, "cuda").device().index(), 0);
  }
  EXPECT_EQ(torch::ones({1}, "cuda").device().index(), 2);
}

TEST(Devices, ProcessesCannotShareTensors) {
  const ScopedGpuProcess first(process_seeing("0"));
  const auto theirs = torch::ones({2}, "cuda");
  const ScopedGpuProcess second(process_seeing("1"));
  const auto ours = torch::ones({2}, "cuda");
  EXPECT_THAT([&] { return ours + theirs; }, ThrowsWith("two different processes"));
  EXPECT_THAT([&] { ours.copy_(theirs); }, ThrowsWith("two different processes"));
}

TEST(Memory, IsCountedToTheByte) {
  const auto process = process_seeing("2,3");
  const ScopedGpuProcess scope(process);
  auto ten = torch::ones({10}, "cuda:1");
  const auto view = ten.view({2, 5}).t();
  const auto other = bytes_on("cuda:0"s, 7);
  EXPECT_EQ((ten + ten).numel(), 10);
  ten.reset();

  const GpuUsage usage = process->usage(1);
  EXPECT_EQ(usage.allocated_bytes, 40);
  EXPECT_EQ(usage.peak_bytes, 80);
  EXPECT_EQ(usage.free_bytes, 960);
  EXPECT_EQ(process->allocated_bytes(), 47);
  EXPECT_EQ(process->peak_bytes(), 80);
}

TEST(Memory, LibTorchsOwnQueriesAgree) {
  const auto process = process_seeing("0");
  const ScopedGpuProcess scope(process);
  const auto kept = bytes_on(c10::kCUDA, 100);
  bytes_on(c10::kCUDA, 200);
  EXPECT_EQ(at::accelerator::getDeviceStats(0).allocated_bytes[0].current, 100);
  EXPECT_EQ(at::accelerator::getDeviceStats(0).allocated_bytes[0].peak, 300);
  EXPECT_THAT(at::accelerator::getMemoryInfo(0), ::testing::Pair(900, 1000));
  at::accelerator::resetPeakStats(0);
  EXPECT_EQ(at::accelerator::getDeviceStats(0).allocated_bytes[0].peak, 100);
  EXPECT_EQ(process->peak_bytes(), 300);
}

TEST(Memory, RunningOutSaysWhoHoldsWhat) {
  const auto node = small_node();
  const ScopedGpuProcess neighbour(process_seeing("3", node));
  const auto theirs = bytes_on(c10::kCUDA, 600);
  const ScopedGpuProcess scope(process_seeing("0,3", node));
  const auto ours = bytes_on("cuda:1"s, 300);
  const auto refused = ThrowsWith<c10::OutOfMemoryError>(
      "CUDA out of memory. Tried to allocate 300 bytes on cuda:1 (GPU 3 of node7). Of its 1000 "
      "bytes, this process holds 300 bytes, other processes hold 600 bytes, and 100 bytes is "
      "free.");
  EXPECT_THAT([] { bytes_on("cuda:1"s, 300); }, refused);
  EXPECT_THAT([&] { return ours + ours; }, refused);
  EXPECT_EQ(bytes_on("cuda:1"s, 100).numel(), 100);
}

TEST(Memory, AnOutputThatCannotGrowStaysAsItWas) {
  const auto process = process_seeing("0");
  const ScopedGpuProcess scope(process);
  auto out = torch::full({2}, 7.0, "cuda");
  auto none = out.narrow(0, 0, 0);
  EXPECT_THROW(torch::arange_out(none, 1000), c10::OutOfMemoryError);
  EXPECT_THROW(out.resize_({1000}), c10::OutOfMemoryError);
  EXPECT_THROW(out.set_(out.storage(), 0, {1000}, {1}), c10::OutOfMemoryError);
  ASSERT_EQ(none.numel(), 0);
  ASSERT_THAT(out.sizes(), ElementsAre(2));
  EXPECT_EQ(torch::arange_out(out, 3, 5, 1).sum().item<float>(), 7);
  EXPECT_EQ(process->allocated_bytes(), 8);
}

TEST(Memory, AGpuCanBeLargerThanTheHost) {
  const ScopedGpuProcess scope(process_seeing(
      "0", std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 1, .memory_bytes = int64_t{1} << 40})));
  const auto most = bytes_on(c10::kCUDA, int64_t{900} << 30);
  EXPECT_EQ(most[-1].fill_(5).item<int>(), 5);
  EXPECT_THAT([] { torch::ones({int64_t{50} << 30}, "cuda"); },
              ThrowsWith<c10::OutOfMemoryError>("200.00 GiB"));
}

TEST(Memory, ATensorOutlivesItsProcessAndIsFreedAnywhere) {
  const auto node = small_node();
  const auto captured = std::make_shared<int>();
  torch::Tensor survivor;
  {
    const ScopedGpuProcess scope(std::make_shared<GpuProcess>(
        node, GpuProcessOptions{.on_first_touch = [captured](int gpu) { *captured = gpu; }}));
    survivor = torch::full({10}, 2.0, "cuda:1");
  }
  EXPECT_EQ(captured.use_count(), 1);
  const auto observer = process_seeing("1", node);
  EXPECT_EQ(observer->usage(0).free_bytes, 960);
  EXPECT_EQ(survivor.cpu().sum().item<float>(), 20);
  std::thread([&] { survivor.reset(); }).join();
  EXPECT_EQ(observer->usage(0).free_bytes, 1000);
}

using VirtualGpus = OnFourGpus;

TEST_F(VirtualGpus, ACpuAliasSharesTheMemoryAndMayOutliveTheTensor) {
  auto tensor = torch::arange(6.0, kGpu).view({2, 3}).t().requires_grad_();
  torch::Tensor alias;
  std::thread([&] { alias = cpu_alias(tensor).mul_(2); }).join();
  EXPECT_TRUE(alias.is_cpu());
  EXPECT_FALSE(alias.requires_grad());
  EXPECT_EQ(process->host_synchronizations(), 0);
  EXPECT_TRUE(MatchesCpu(tensor, torch::arange(6.0).view({2, 3}).t() * 2));
  tensor.reset();
  EXPECT_EQ(process->allocated_bytes(), 0);
  EXPECT_EQ(alias.sum().item<float>(), 30);
  EXPECT_THAT([&] { alias.resize_({100}); }, ThrowsWith("not resizable"));
  EXPECT_FALSE(cpu_alias(torch::ones({1}, torch::requires_grad())).requires_grad());
}

TEST_F(VirtualGpus, ThreadsTrainAtTheSameTimeEachOnItsOwnThread) {
  const auto shared = torch::full({8}, 3.0, kGpu);
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      const ScopedGpuProcess bound(process);
      const auto weight = torch::ones({8}, torch::device(kGpu).requires_grad(true));
      weight.register_hook([id = std::this_thread::get_id()](const torch::Tensor&) {
        EXPECT_EQ(std::this_thread::get_id(), id);
      });
      for (int step = 0; step < 200; ++step) (weight * shared).sum().backward();
      EXPECT_TRUE(MatchesCpu(weight.grad(), torch::full({8}, 600.0)));
    });
  }
}

TEST_F(VirtualGpus, AForkedChildCanRunBackward) {
  const auto gradient = [] {
    const auto x = torch::full({1}, 3.0, torch::device(kGpu).requires_grad(true));
    (x * x).backward();
    return x.grad().item<int>();
  };
  ASSERT_EQ(gradient(), 6);
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(gradient());
    } catch (const c10::Error&) {
      _exit(1);
    }
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 6);
}

TEST_F(VirtualGpus, GradientsFlowAcrossDevices) {
  const auto x = torch::full({2}, 3.0, torch::device(kGpu).requires_grad(true));
  ((x * x).to("cuda:1") * 2).cpu().sum().backward();
  EXPECT_TRUE(MatchesCpu(x.grad(), torch::full({2}, 12.0)));
  EXPECT_THAT(process->touched(), ElementsAre(1, 3));
}

TEST_F(VirtualGpus, FuturesCarryGpuTensors) {
  const auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::TensorType::get(), std::vector{kGpu});
  const auto doubled = future->then(
      [](c10::ivalue::Future& done) { return c10::IValue(done.value().toTensor() * 2); },
      c10::TensorType::get());
  future->markCompleted(torch::ones({2}, kGpu));
  doubled->wait();
  EXPECT_TRUE(MatchesCpu(doubled->value().toTensor(), torch::full({2}, 2.0)));
  EXPECT_THAT(process->touched(), ElementsAre(3));
}

TEST_F(VirtualGpus, StreamsAreCurrentPerDeviceAndEventsComplete) {
  const c10::Stream side = c10::impl::VirtualGuardImpl(c10::kCUDA).getNewStream(kGpu);
  c10::Event event(c10::kCUDA);
  {
    const c10::StreamGuard guard(side);
    EXPECT_EQ(at::accelerator::getCurrentStream(3), side);
    EXPECT_EQ(at::accelerator::getCurrentStream(0).id(), 0);
    torch::ones({1}, kGpu).record_stream(side);
    event.record(side);
  }
  EXPECT_NE(at::accelerator::getCurrentStream(3), side);
  EXPECT_TRUE(event.query());
}

TEST_F(VirtualGpus, PinnedMemoryKnowsThatItIs) {
  const auto pageable = torch::arange(4.0);
  EXPECT_TRUE(pageable.pin_memory().is_pinned());
  EXPECT_TRUE(torch::empty({4}, torch::TensorOptions().pinned_memory(true)).is_pinned());
  EXPECT_FALSE(pageable.is_pinned());
  EXPECT_TRUE(MatchesCpu(pageable.pin_memory().to(kGpu, /*non_blocking=*/true), pageable));
}

TEST_F(VirtualGpus, CountsWhenTheHostMustWait) {
  auto x = torch::arange(4.0, kGpu);
  const auto mask = x > 1;
  const auto positions = torch::arange(4, kGpu);
  const auto waits = [&](const auto& action) {
    const int64_t before = process->host_synchronizations();
    action();
    return process->host_synchronizations() - before;
  };
  EXPECT_EQ(waits([&] { x.sum().item(); }), 1);
  EXPECT_EQ(waits([&] { x.cpu(); }), 1);
  EXPECT_EQ(waits([&] { x.nonzero(); }), 1);
  EXPECT_EQ(waits([&] { x.equal(x); }), 1);
  EXPECT_EQ(waits([&] { x.index({mask}); }), 1);
  EXPECT_EQ(waits([&] { x.masked_select(mask); }), 1);
  EXPECT_EQ(waits([&] { x.index_put_({mask}, x.narrow(0, 0, 2).clone()); }), 1);
  EXPECT_EQ(waits([&] { torch::_unique2(x); }), 1);
  EXPECT_EQ(waits([&] { positions.bincount(); }), 1);
  EXPECT_EQ(waits([&] { torch::repeat_interleave(positions); }), 1);
  EXPECT_EQ(waits([&] { torch::cuda::synchronize(3); }), 1);

  EXPECT_EQ(waits([&] { (x * 2).softmax(0).to("cuda:1"); }), 0);
  EXPECT_EQ(waits([&] { x.to(kCpu, /*non_blocking=*/true); }), 0);
  EXPECT_EQ(waits([&] { x.index({positions}); }), 0);
  EXPECT_EQ(waits([&] { x.index_put_({mask}, 0); }), 0);
  EXPECT_EQ(waits([&] { torch::repeat_interleave(positions, 6); }), 0);
}

}  // namespace
}  // namespace lockstep::test
