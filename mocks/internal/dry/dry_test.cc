// Runs without values, against the same calls with the CPU's kernels.

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "lockstep/mocks/gpu/internal/fixture.h"
#include "lockstep/mocks/gpu/internal/made_up_calls.h"
#include "lockstep/mocks/gpu/internal/replace_tensors.h"
#include "lockstep/mocks/internal/dry/dry_gpus.h"

namespace lockstep::test::internal {
namespace {

namespace nn = torch::nn;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using torch::Tensor;

struct OnGpus {
  std::shared_ptr<GpuProcess> process = std::make_shared<GpuProcess>(
      std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4, .allocator = {.caching = true}}),
      GpuProcessOptions{});
  ScopedGpuProcess scope{process};
};

struct WithoutValues : OnGpus {
  explicit WithoutValues(bool fuses = false) : dry(*process, {.fuses = fuses}) {
    dry.memory().recorder.start(dry.process().context(kGpu.index()).current_stream());
  }
  Tape tape() const {
    dry.memory().end_fusion();
    return dry.memory().recorder.take();
  }
  DryGpus dry;
};

/// Strides mean nothing where there is one element.
std::string outline(const Tensor& tensor) {
  if (!tensor.defined()) return "none ";
  std::vector<int64_t> strides = tensor.strides().vec();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) == 1 || tensor.numel() == 0) strides[dim] = 0;
  }
  return c10::str(tensor.dtype(), tensor.sizes(), at::IntArrayRef(strides), " ");
}

std::string outlines(const std::vector<c10::IValue>& values) {
  std::string all;
  for (const c10::IValue& value : values)
    gpu_internal::for_each_tensor(value, [&](const Tensor& each) { all += outline(each); });
  return all;
}

TEST(DryRun, GivesEachOperatorTheCpusShapesAndStridesOrNamesIt) {
  made_up::IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  const WithoutValues gpus;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::set<std::string> compared;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = dispatcher.findOp(name).value();
    if (!made_up::is_compared(op) || !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    for (const made_up::Guess& guess : made_up::kGuesses) {
      std::optional<std::vector<c10::IValue>> expected;
      try {
        expected = made_up::call(op, guess, kCpu);
      } catch (const std::exception&) {
        continue;
      }
      if (!expected) continue;
      try {
        EXPECT_EQ(outlines(made_up::call(op, guess, kGpu).value()), outlines(*expected)) << name;
        compared.insert(c10::toString(name));
      } catch (const c10::Error& error) {
        EXPECT_THAT(error.what_without_backtrace(), HasSubstr("cannot run without values")) << name;
      }
    }
  }
  RecordProperty("operators", static_cast<int>(compared.size()));
  EXPECT_GT(compared.size(), 550);
}

/// Each operator that has given a GPU tensor, with its results, and last the peak.
std::vector<std::string> trace(const OnGpus& gpus, const std::function<void()>& program) {
  static std::vector<std::string> lines;
  const auto note = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    const auto on_gpu = [](const c10::IValue& each) {
      return each.isTensor() && each.toTensor().defined() && each.toTensor().is_cuda();
    };
    if (std::ranges::any_of(call.outputs(), on_gpu))
      lines.push_back(std::string(call.name()) + " " + outlines(call.outputs()));
  };
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, note).needsOutputs(true));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  lines.clear();
  program();
  lines.push_back(std::to_string(gpus.process->peak_bytes()));
  return lines;
}

void expect_same_without_values(const std::function<void()>& program) {
  const std::vector<std::string> expected = trace(OnGpus(), program);
  const std::vector<std::string> actual = trace(WithoutValues(), program);
  ASSERT_GT(expected.size(), 20);
  const auto [one, other] = std::ranges::mismatch(actual, expected);
  EXPECT_TRUE(one == actual.end())
      << *one << "in place of " << *other << "after\n"
      << fmt::to_string(fmt::join(std::max(one - 12, actual.begin()), one, "\n"));
}

template <typename Optimizer>
void train(nn::Module& model, const std::function<Tensor()>& loss, const auto& options) {
  Optimizer optimizer(model.parameters(), options);
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    loss().backward();
    nn::utils::clip_grad_value_(model.parameters(), 1);
    optimizer.step();
  }
}

TEST(DryRun, FollowsATransformerOperatorByOperator) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    expect_same_without_values([&] {
      nn::Embedding embedding(11, 16);
      nn::TransformerEncoderLayer layer(
          nn::TransformerEncoderLayerOptions(16, 2).dim_feedforward(24).activation(torch::kGELU));
      nn::ModuleList all(embedding, layer);
      all->to(kGpu, dtype);
      const Tensor ids = torch::zeros({5, 3}, at::kLong).to(kGpu);
      const auto loss = [&] {
        const Tensor x = at::rms_norm(layer(embedding(ids)), {16}, embedding->weight[0]);
        const Tensor heads = at::silu(x).view({5, 3, 2, 8}).permute({1, 2, 0, 3});
        const Tensor mixed = at::scaled_dot_product_attention(heads, heads, heads, {}, 0.1, true);
        const Tensor logits = mixed.permute({2, 0, 1, 3}).flatten(2).matmul(embedding->weight.t());
        return at::cross_entropy_loss(at::where(logits > 0, logits, 0).flatten(0, 1),
                                      ids.flatten());
      };
      train<torch::optim::AdamW>(*all, loss, torch::optim::AdamWOptions().amsgrad(true));
    });
  }
}

TEST(DryRun, FollowsAConvolutionalNetworkOperatorByOperator) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    expect_same_without_values([&] {
      nn::Sequential net(
          nn::Conv2d(nn::Conv2dOptions(3, 8, 3).stride(2).padding(1)), nn::BatchNorm2d(8),
          nn::ReLU(nn::ReLUOptions(true)), nn::MaxPool2d(2),
          nn::Conv2d(nn::Conv2dOptions(8, 8, 3).groups(4).dilation(2).padding(2).bias(false)),
          nn::GroupNorm(2, 8), nn::ReLU6(),
          nn::ConvTranspose2d(nn::ConvTranspose2dOptions(8, 4, 2).stride(2)), nn::LeakyReLU(),
          nn::AvgPool2d(2), nn::Dropout2d(), nn::AdaptiveAvgPool2d(2));
      net->to(kGpu);
      const Tensor images = torch::zeros({2, 3, 17, 17}).contiguous(format).to(kGpu);
      const Tensor labels = torch::zeros({2, 2, 2}, at::kLong).to(kGpu);
      const auto loss = [&] {
        const Tensor y = net->forward(images);
        const Tensor target = torch::zeros_like(y);
        return at::cross_entropy_loss(y, labels) + at::mse_loss(y, target) + y.flip(2).var() +
               at::smooth_l1_loss(y, target) + at::binary_cross_entropy_with_logits(y, target);
      };
      train<torch::optim::SGD>(*net, loss,
                               torch::optim::SGDOptions(0.1).momentum(0.9).nesterov(true));
    });
  }
}

TEST(DryRun, FollowsTheOtherOptimizersAndAnLstm) {
  expect_same_without_values([] {
    nn::LSTM net(4, 6);
    net->to(kGpu);
    const auto loss = [&] { return std::get<0>(net(torch::zeros({3, 2, 4}, kGpu))).abs().max(); };
    train<torch::optim::Adam>(*net, loss, torch::optim::AdamOptions().weight_decay(0.1));
    train<torch::optim::RMSprop>(*net, loss, torch::optim::RMSpropOptions().centered(true));
    train<torch::optim::Adagrad>(*net, loss, torch::optim::AdagradOptions());
  });
}

TEST(DryRun, HoldsMoreThanAnyMachineHasAndCountsAProductsWork) {
  const WithoutValues gpus;
  const int64_t n = 1 << 20;
  const Tensor matrix = torch::empty({n, n}, at::dtype(at::kBFloat16).device(kGpu));
  EXPECT_THAT(matrix.mm(matrix.narrow(1, 0, 8)).sizes(), ElementsAre(n, 8));
  EXPECT_EQ(gpus.process->peak_bytes(), 2 * n * n + 2 * n * 8 + 8'519'680);
  const KernelWork work = gpus.tape().kernels.at(0).work;
  EXPECT_EQ(work.flops, 2.0 * n * n * 8);
  EXPECT_EQ(work.bytes, 2.0 * (n * n + 2 * n * 8));
}

TEST(DryRun, KeepsWhatTheHostHasCopiedUntilAKernelWritesThere) {
  const WithoutValues gpus;
  const Tensor number = torch::tensor({7}).to(kGpu);
  EXPECT_EQ(number.to(at::kDouble).item<double>(), 7);
  EXPECT_EQ(number.add_(1).item<int64_t>(), 0);
}

TEST(DryRun, NamesAnOperatorThatNeedsValuesOrHasNoShapeFunction) {
  const WithoutValues gpus;
  const Tensor x = torch::ones({4}, kGpu);
  EXPECT_THAT([&] { x.nonzero(); }, ThrowsWith("aten::nonzero"));
  EXPECT_THAT([&] { x.index({x > 0}); }, ThrowsWith("shape depends on them"));
  EXPECT_THAT([&] { x.histc(); }, ::testing::ThrowsMessage<c10::NotImplementedError>(AllOf(
                                      HasSubstr("aten::histc"), HasSubstr("no shape function"))));
  EXPECT_THAT([&] { x.add(torch::ones({3}, kGpu)); }, ThrowsWith("must match"));
}

TEST(DryRun, FusedOperatorsMakeOnePassAndKeepNothingBetweenThem) {
  constexpr int64_t kBytes = 64 << 20;
  for (const bool fuses : {false, true}) {
    const WithoutValues gpus(fuses);
    const Tensor x = torch::empty({kBytes / 4}).to(kGpu);
    const at::NoGradGuard no_grad;
    const Tensor y = (x.sin() * x).exp();
    double moved = 0;
    for (const TapedKernel& kernel : gpus.tape().kernels)
      moved += kernel.work.kind == KernelWork::Kind::kMemory ? kernel.work.bytes : 0;
    EXPECT_EQ(moved, (fuses ? 2 : 2 + 3 + 2) * kBytes);
    EXPECT_EQ(gpus.process->peak_bytes(), (fuses ? 2 : 4) * kBytes);
  }
}

}  // namespace
}  // namespace lockstep::test::internal
