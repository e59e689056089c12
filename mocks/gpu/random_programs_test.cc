// Random sequences of operators leave the same tensors on a virtual GPU as on the CPU.

#include <array>
#include <random>
#include <set>

#include <fmt/format.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

using torch::Tensor;

/// Reads, and may write or reshape, two matrices that may share memory. Returns a third.
using Step = Tensor (*)(Tensor& a, Tensor& b);

#define STEP(...) [](Tensor& a, [[maybe_unused]] Tensor& b) -> Tensor { return __VA_ARGS__; }

const std::vector<Step> kSteps = {
    STEP(a + b),
    STEP(a.mm(b.t()).tanh()),
    STEP(a.softmax(1)),
    STEP(a.sum(0, true)),
    STEP(torch::cat({a, b})),
    STEP(torch::where(a > 0, a, b)),
    STEP(std::get<0>(a.sort(0))),
    STEP(a.index({a.sum(1) > 0})),
    STEP(a.to(torch::kDouble).sin().to(torch::kFloat)),
    STEP(a.cpu().clone().to(a.device())),
    STEP(torch::rand_like(a)),
    STEP(torch::dropout(a, 0.5, true)),

    STEP(a.t()),
    STEP(a.slice(0, 1)),
    STEP(a.slice(1, 0, std::nullopt, 2)),
    STEP(a.reshape({2, -1})),
    STEP(a.select(0, 0).unfold(0, 2, 1)),
    STEP(a.narrow(0, 0, 1).expand({4, -1})),
    STEP(a.diagonal().unsqueeze(0)),

    STEP(a.add_(b)),
    STEP(a.clamp_(-0.5, 0.5)),
    STEP(a.copy_(b)),
    STEP(a.normal_()),
    STEP(a.index_put_({a > 0}, -1)),
    STEP(a.t_()),
    STEP(a.set_(b)),
    STEP(a.resize_({5, 4}).fill_(2)),
    STEP(torch::mul_out(a, a, b)),
    STEP(a.resize_({0, 0}), torch::full_out(a, {6, 4}, 3)),
};

/// The live tensors of a program on one device.
struct Machine {
  Machine(c10::Device device, uint64_t seed) {
    torch::manual_seed(seed);
    for (Tensor& tensor : tensors) tensor = torch::randn({4, 4}, device);
  }

  /// Returns false if the operator refuses its arguments.
  bool run(Step step, size_t a, size_t b, size_t result, uint64_t seed) {
    torch::manual_seed(seed);
    try {
      tensors[result] = step(tensors[a], tensors[b]);
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  }

  int64_t storage_bytes() const {
    std::set<const c10::StorageImpl*> seen;
    size_t bytes = 0;
    for (const Tensor& tensor : tensors) {
      // A view keeps its base alive, even after set_ has given one of them another storage.
      const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
      for (const c10::Storage& storage : {tensor.storage(), base.storage()}) {
        if (seen.insert(storage.unsafeGetStorageImpl()).second) bytes += storage.nbytes();
      }
    }
    return static_cast<int64_t>(bytes);
  }

  std::array<Tensor, 4> tensors;
};

using RandomPrograms = OnFourGpus;

TEST_F(RandomPrograms, GiveTheCpusValuesLayoutsErrorsAndMemory) {
  std::set<size_t> succeeded;
  for (uint64_t seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    Machine cpu(kCpu, seed);
    Machine gpu(kGpu, seed);
    for (int position = 0; position < 20; ++position) {
      const size_t step = random() % kSteps.size();
      const size_t a = random() % 4;
      const size_t b = random() % 4;
      const size_t result = random() % 4;
      const uint64_t draws = random();
      SCOPED_TRACE(fmt::format("seed {}, position {}, step {}", seed, position, step));

      const bool accepted = cpu.run(kSteps[step], a, b, result, draws);
      ASSERT_EQ(gpu.run(kSteps[step], a, b, result, draws), accepted);
      if (accepted) succeeded.insert(step);
      for (size_t i = 0; i < cpu.tensors.size(); ++i) {
        ASSERT_TRUE(MatchesCpu(gpu.tensors[i], cpu.tensors[i]));
        ASSERT_EQ(gpu.tensors[i].strides(), cpu.tensors[i].strides());
      }
      ASSERT_EQ(process->allocated_bytes(), cpu.storage_bytes());
    }
  }
  EXPECT_EQ(succeeded.size(), kSteps.size());
}

}  // namespace
}  // namespace lockstep::test
