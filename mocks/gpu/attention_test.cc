// scaled_dot_product_attention takes the kernel that CUDA would, with its memory and right values.

#include <random>

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

using torch::Tensor;

struct Shape {
  torch::Dtype dtype = torch::kBFloat16;
  int64_t queries = 8;
  int64_t keys = 8;
  int64_t features = 16;
  int64_t value_features = 0;  ///< 0 means as many.
  int64_t key_heads = 4;
  bool causal = false;
  bool masked = false;
  double dropout = 0;

  /// Query, key and value.
  std::vector<Tensor> draw() const {
    std::vector tensors{
        torch::randn({2, 4, queries, features}), torch::randn({2, key_heads, keys, features}),
        torch::randn({2, key_heads, keys, value_features > 0 ? value_features : features})};
    for (Tensor& each : tensors) each = each.to(kGpu, dtype).requires_grad_();
    return tensors;
  }

  Tensor attend(const std::vector<Tensor>& in, std::optional<Tensor> mask = {}) const {
    if (masked && !mask)
      mask = torch::ones({2, 1, 1, keys}, torch::dtype(torch::kBool).device(kGpu));
    return torch::scaled_dot_product_attention(in[0], in[1], in[2], mask, dropout, causal, {},
                                               /*enable_gqa=*/key_heads != 4);
  }

  std::string kernel() const {
    auto node = attend(draw()).grad_fn();
    if (node->name().starts_with("Slice")) node = node->next_edge(0).function;  // Of the padding.
    return node->name().find("Flash") != std::string::npos       ? "flash"
           : node->name().find("Efficient") != std::string::npos ? "efficient"
                                                                 : "math";
  }
};

using Attention = OnFourGpus;

TEST_F(Attention, TakesTheKernelThatCudaTakes) {
  for (const Shape& shape : std::vector<Shape>{{},
                                               {.dtype = torch::kHalf},
                                               {.features = 256},
                                               {.features = 5},
                                               {.keys = 3},
                                               {.key_heads = 2},
                                               {.causal = true},
                                               {.dropout = 0.1}}) {
    EXPECT_EQ(shape.kernel(), "flash");
  }
  for (const Shape& shape : std::vector<Shape>{{.dtype = torch::kFloat, .features = 4},
                                               {.features = 264},
                                               {.value_features = 8},
                                               {.keys = 3, .causal = true},
                                               {.masked = true, .dropout = 0.1}}) {
    EXPECT_EQ(shape.kernel(), "efficient");
  }
  for (const Shape& shape : std::vector<Shape>{{.dtype = torch::kDouble},
                                               {.dtype = torch::kFloat, .features = 6},
                                               {.dtype = torch::kFloat, .key_heads = 2},
                                               {.features = 12, .masked = true},
                                               {.key_heads = 2, .masked = true}}) {
    EXPECT_EQ(shape.kernel(), "math");
  }
}

TEST_F(Attention, ObeysTheFlagsThatTurnKernelsOff) {
  at::Context& flags = at::globalContext();
  const auto restore = c10::make_scope_exit([&] {
    flags.setSDPUseFlash(true);
    flags.setSDPUseMemEfficient(true);
    flags.setSDPUseMath(true);
  });
  flags.setSDPUseFlash(false);
  EXPECT_EQ(Shape().kernel(), "efficient");
  flags.setSDPUseMemEfficient(false);
  EXPECT_EQ(Shape().kernel(), "math");
  flags.setSDPUseMath(false);
  EXPECT_THAT([] { Shape{.dtype = torch::kFloat}.kernel(); }, ThrowsWith("No available kernel"));
}

TEST_F(Attention, MemoryIsLinearInTheLengthUnlessTheKernelIsMath) {
  const auto growth = [](Shape shape) {
    std::vector<double> peaks;
    for (const int64_t length : {128, 512}) {
      const auto own = std::make_shared<GpuProcess>(
          std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4}), GpuProcessOptions{});
      const ScopedGpuProcess own_scope(own);
      shape.queries = shape.keys = length;
      shape.attend(shape.draw()).sum().backward();
      peaks.push_back(static_cast<double>(own->peak_bytes()));
    }
    return peaks[1] / peaks[0];
  };
  EXPECT_NEAR(growth({.key_heads = 1, .causal = true, .dropout = 0.1}), 4, 0.1);
  EXPECT_NEAR(growth({.dtype = torch::kFloat, .masked = true, .dropout = 0.1}), 4, 0.1);
  EXPECT_GT(growth({.dtype = torch::kDouble}), 12);
}

/// The output and the gradients of `in`, whose fourth is an additive mask if there is one.
std::vector<Tensor> with_gradients(const Tensor& output, const std::vector<Tensor>& in,
                                   const Tensor& upstream) {
  std::vector<Tensor> all = torch::autograd::grad({output}, in, {upstream.to(output.options())});
  all.push_back(output);
  for (Tensor& each : all) each = each.detach().to(kCpu, torch::kDouble);
  return all;
}

std::vector<Tensor> in_double(std::vector<Tensor> tensors) {
  for (Tensor& each : tensors) each = each.detach().to(kCpu, torch::kDouble).requires_grad_();
  return tensors;
}

/// The definition, with the factors that dropout gave to the weights.
Tensor by_definition(const Shape& shape, const std::vector<Tensor>& in, const Tensor& kept) {
  const auto repeated = [&](const Tensor& shared) {
    return shared.repeat_interleave(4 / shape.key_heads, 1);
  };
  Tensor scores = in[0].matmul(repeated(in[1]).mT()) / std::sqrt(shape.features);
  if (in.size() > 3) scores = scores + in[3];
  if (shape.causal) scores = scores + torch::full({shape.queries, shape.keys}, -INFINITY).triu(1);
  return (scores.softmax(-1) * kept).matmul(repeated(in[2]));
}

void expect_right_values(const Shape& shape, const Tensor& kept = torch::ones({})) {
  std::vector<Tensor> in = shape.draw();
  if (shape.masked)
    in.push_back(torch::randn({4, shape.queries, shape.keys}, in[0].options()).requires_grad_());
  const Tensor upstream = torch::randn({2, 4, shape.queries, in[2].size(-1)}).to(shape.dtype);
  torch::manual_seed(1);
  const Tensor output = shape.attend(in, shape.masked ? std::optional(in[3]) : std::nullopt);
  const std::vector<Tensor> exact = in_double(in);
  const std::vector<Tensor> actual = with_gradients(output, in, upstream);
  const std::vector<Tensor> wanted =
      with_gradients(by_definition(shape, exact, kept), exact, upstream);
  const double tolerance = shape.dtype == torch::kFloat  ? 1e-5
                           : shape.dtype == torch::kHalf ? 3e-3
                                                         : 2e-2;
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_LE((actual[i] - wanted[i]).norm().item<double>(),
              tolerance * wanted[i].norm().item<double>())
        << "tensor " << i;
  }
}

TEST_F(Attention, ValuesAndGradientsAreThoseOfTheDefinition) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 60; ++trial) {
    const auto from = [&](auto... choices) {
      return std::array{choices...}[random() % sizeof...(choices)];
    };
    const int64_t queries = trial < 4 ? 400 : from(2, 7, 33);  // The long ones take several blocks.
    SCOPED_TRACE(trial);
    torch::manual_seed(trial);
    const bool masked = from(false, true);
    expect_right_values({.dtype = from(torch::kFloat, torch::kHalf, torch::kBFloat16),
                         .queries = queries,
                         .keys = queries + from(0, 0, 3),
                         .features = from(5, 8, 16),
                         .value_features = from(0, 0, 8),
                         .key_heads = from(4, 4, 2, 1),
                         .causal = !masked && from(false, true),
                         .masked = masked});
  }
}

TEST_F(Attention, BothPassesDropTheSameWeights) {
  for (const torch::Dtype dtype : {torch::kHalf, torch::kFloat}) {
    const Shape shape{.dtype = dtype, .queries = 16, .keys = 16, .dropout = 0.25};
    // With the identity for values, the output is the weights.
    std::vector<Tensor> in = shape.draw();
    in[2] = torch::eye(16, in[2].options()).repeat({2, 4, 1, 1});
    torch::manual_seed(1);
    const Tensor kept = shape.attend(in).cpu() != 0;
    EXPECT_NEAR(kept.to(torch::kFloat).mean().item<double>(), 0.75, 0.04);
    EXPECT_FALSE(kept.equal(shape.attend(in).cpu() != 0));
    expect_right_values(shape, kept.to(torch::kDouble) / 0.75);
  }
}

TEST_F(Attention, ARowThatSeesNothingGivesZeros) {
  const Shape shape{.dtype = torch::kFloat};
  const std::vector<Tensor> in = shape.draw();
  const Tensor output =
      shape.attend(in, torch::ones({8, 8}, torch::dtype(torch::kBool).device(kGpu)).tril(-1));
  EXPECT_EQ(output.select(2, 0).abs().sum().item<float>(), 0);
  for (const Tensor& each : with_gradients(output, in, torch::ones_like(output)))
    EXPECT_TRUE(each.isfinite().all().item<bool>());
}

TEST_F(Attention, HeadsThatCameSideBySideLeaveSo) {
  for (const torch::Dtype dtype : {torch::kHalf, torch::kFloat}) {
    const Tensor x = torch::ones({2, 5, 4, 8}, torch::dtype(dtype).device(kGpu)).transpose(1, 2);
    EXPECT_TRUE(torch::scaled_dot_product_attention(x, x, x).transpose(1, 2).is_contiguous());
  }
  EXPECT_EQ(process->host_synchronizations(), 0);
}

using FusedRmsNorm = OnFourGpus;

TEST_F(FusedRmsNorm, HasTheValuesAndGradientsOfTheCpusComposite) {
  at::manual_seed(3);
  const at::Tensor given = at::randn({2, 3, 4, 5}, at::kDouble);
  const at::Tensor inputs = at::randn_like(given);
  const at::Tensor scales = at::randn({4, 5}, at::kDouble);
  const auto pass = [&](c10::Device device) {
    const at::Tensor x = inputs.to(device).detach().requires_grad_();
    const at::Tensor weight = scales.to(device).detach().requires_grad_();
    const at::Tensor y = at::rms_norm(x, {4, 5}, weight) + at::rms_norm(x, {5}, {}, 0.5);
    y.backward(given.to(device));
    return std::array{y.detach(), x.grad(), weight.grad()};
  };
  const auto expected = pass(kCpu);
  const auto actual = pass(kGpu);
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(MatchesCpu(actual[i], expected[i], 1e-12));
}

}  // namespace
}  // namespace lockstep::test
