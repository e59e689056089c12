// Single operators, compared with the CPU.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"
#include "lockstep/mocks/gpu/internal/generator.h"

namespace lockstep::test {
namespace {

using torch::Tensor;
using torch::indexing::None;
using torch::indexing::Slice;

/// Each case gets the same 4 by 6 matrix, on either device, and may write to it.
using Cases = std::vector<std::pair<const char*, Tensor (*)(Tensor&)>>;

// Makes the code of a case its name.
#define CASE(...) {#__VA_ARGS__, []([[maybe_unused]] Tensor& x) -> Tensor { return __VA_ARGS__; }}

class Operators : public OnFourGpus {
 protected:
  static Tensor matrix(c10::Device device) {
    torch::manual_seed(0);
    Tensor x = torch::randn({4, 6}, torch::kDouble).to(device);
    torch::manual_seed(1);
    return x;
  }

  /// Compares results, their strides, and what was written to the matrix.
  static void expect_as_on_cpu(const Cases& cases) {
    for (const auto& [name, run] : cases) {
      SCOPED_TRACE(name);
      Tensor on_cpu = matrix(kCpu);
      const Tensor expected = run(on_cpu);
      Tensor on_gpu = matrix(kGpu);
      Tensor actual;
      EXPECT_NO_THROW(actual = run(on_gpu));
      if (!actual.defined()) continue;
      EXPECT_TRUE(MatchesCpu(actual, expected));
      EXPECT_EQ(actual.strides(), expected.strides());
      EXPECT_EQ(actual.is_alias_of(on_gpu), expected.is_alias_of(on_cpu));
      EXPECT_TRUE(MatchesCpu(on_gpu, on_cpu));
    }
  }

  /// Compares results, and the gradients that they send to the matrix.
  static void expect_gradients_as_on_cpu(const Cases& cases) {
    for (const auto& [name, run] : cases) {
      SCOPED_TRACE(name);
      const auto result_and_gradient = [run = run](c10::Device device) {
        Tensor x = matrix(device).requires_grad_();
        const Tensor result = run(x);
        result.abs().square().sum().backward();
        return std::pair(result, x.grad());
      };
      const auto expected = result_and_gradient(kCpu);
      std::pair<Tensor, Tensor> actual;
      EXPECT_NO_THROW(actual = result_and_gradient(kGpu));
      if (!actual.first.defined()) continue;
      EXPECT_TRUE(MatchesCpu(actual.first, expected.first, 1e-10));
      EXPECT_TRUE(MatchesCpu(actual.second, expected.second, 1e-10));
    }
  }
};

Tensor indices(const Tensor& like, at::IntArrayRef values) {
  return torch::tensor(values).to(like.device());
}

/// An argument for `out=` that must grow.
Tensor& nothing(const Tensor& like, Tensor&& slot = {}) { return slot = like.new_empty({0}); }

Tensor gram(const Tensor& x) { return x.mm(x.t()) + torch::eye(4, x.options()); }

TEST_F(Operators, WritesThroughViewsReachTheBase) {
  expect_as_on_cpu({
      CASE(x.t().narrow(0, 1, 2).mul_(2)),
      CASE(x.view({2, 12}).select(0, 1).zero_()),
      CASE(x.reshape({3, 8}).diagonal().fill_(1)),
      CASE(x.unfold(1, 2, 3).add_(1)),
      CASE(x.as_strided({2, 2}, {7, 2}, 3).neg_()),
      CASE(x.split(3, 1)[1].copy_(x.new_ones({3}))),
      CASE(x.view(torch::kLong).bitwise_and_(255)),
      CASE(torch::view_as_complex(x.view({4, 3, 2})).mul_(c10::complex<double>(0, 1))),
      CASE(torch::imag(torch::view_as_complex(x.view({4, 3, 2})).conj()).add_(1)),
      CASE(x.t_().unsqueeze_(0).sigmoid_()),
  });
}

TEST_F(Operators, StorageCanBeResizedAndReplaced) {
  expect_as_on_cpu({
      CASE(x.resize_({2, 3})),
      CASE(x.resize_({10, 6}).narrow(0, 4, 6).fill_(1)),
      CASE(x.set_()),
      CASE(x.new_empty({0}).set_(x.t()).mul_(2)),
      CASE(x.new_empty({0}).set_(x.storage()).mul_(2)),
      CASE(x.new_empty({0}).set_(x.storage(), 20, {8}, {1}).fill_(3)),
  });
}

TEST_F(Operators, OutArgumentsAreFilledAndGrow) {
  expect_as_on_cpu({
      CASE(torch::add_out(x, x, x)),
      CASE(torch::mm_out(nothing(x), x, x.t())),
      CASE(torch::cat_out(nothing(x), {x, x.exp()}, 1)),
      CASE(torch::nonzero_out(nothing(x.argmax()), x > 0)),
      CASE(std::get<1>(torch::sort_out(nothing(x), nothing(x.argmax()), x))),
      CASE(torch::linalg_inv_out(nothing(x), gram(x))),
      CASE(torch::linspace_out(nothing(x), 0, 1, 5)),
  });
}

TEST_F(Operators, GrowingAnOutputMovesItsOtherViews) {
  const Tensor base = torch::ones({2}, kGpu);
  Tensor tail = base.narrow(0, 2, 0);
  torch::arange_out(tail, 1000);
  EXPECT_EQ(process->allocated_bytes(), 4008);
  EXPECT_TRUE(MatchesCpu(base, torch::ones({2})));
  EXPECT_EQ(base.data_ptr<float>() + 2, tail.data_ptr<float>());
}

TEST_F(Operators, Indexing) {
  expect_as_on_cpu({
      CASE(x.index({Slice(1, None, 2), indices(x, {5, 0})})),
      CASE(x.index({torch::tensor({3, 1})})),
      CASE(x.index({x > 0})),
      CASE(x.index_put_({x < 0}, 0)),
      CASE(x.index_put_({torch::tensor({0, 0})}, x[1].clone(), /*accumulate=*/true)),
      CASE(x.index_add_(1, indices(x, {1, 1}), x.narrow(1, 0, 2).clone())),
      CASE(x.scatter_(1, x.argsort(1, false), x.clone())),
      CASE(x.masked_fill_(x > 0, torch::tensor(2.0))),
      CASE(torch::one_hot(x.argmax(1), 6)),
      CASE(torch::isin(x.argmax(1), indices(x, {0, 1, 2}))),
      CASE(torch::bucketize(x, torch::arange(3, x.options()))),
      CASE(std::get<2>(torch::_unique2(x.round(), true, true, true))),
      CASE(torch::tril_indices(3, 3, 0, x.options().dtype(torch::kLong))),
  });
}

TEST_F(Operators, ListsAndForeach) {
  expect_as_on_cpu({
      CASE(torch::stack(std::vector(40, x))),
      CASE(torch::_foreach_add_(x.unbind(), 2), x),
      CASE(torch::_foreach_mul_(x.unbind(), torch::tensor(3.0)), x),
      CASE(torch::_foreach_addcmul_({x[0], x[1]}, {x[2], x[2]}, {x[3], x[3]}, 0.5), x),
      CASE(torch::stack(torch::_foreach_norm(x.unbind()))),
      CASE(torch::_fused_sgd_({x[0]}, {x[1]}, {x[2]}, 0.1, 0.9, 0.5, 0, false, false, false), x),
  });
}

TEST_F(Operators, RandomFillsDrawWhatTheCpuDraws) {
  expect_as_on_cpu({
      CASE(x.uniform_().add_(x.new_empty({6}).normal_())),
      CASE(x.exponential_()),
      CASE(torch::randint(10, {5}, x.options())),
      CASE(torch::randperm(9, x.options())),
      CASE(torch::bernoulli(x.sigmoid())),
      CASE(torch::multinomial(x.softmax(1), 2)),
      CASE(torch::poisson(x.exp())),
      CASE(torch::dropout(x, 0.3, true)),
      CASE(torch::dropout(x.t(), 0.3, true)),
      CASE(torch::rrelu(x, 0.1, 0.4, true)),
  });
}

TEST_F(Operators, GradientsOfManyKinds) {
  expect_gradients_as_on_cpu({
      CASE(torch::where(x > 0, x, 0.5).clamp(-1, 1).pow(3)),
      CASE(x.cumprod(1).logcumsumexp(0)),
      CASE(x.std(1) + std::get<0>(x.median(1)) + x.amax(1) + x.norm(3, 1)),
      CASE(x.quantile(0.3, 1)),
      CASE(std::get<0>(x.topk(2)).roll(1).flip(0).repeat({2, 1})),
      CASE(x.unfold(1, 3, 2).gather(1, x.new_zeros({4, 1, 3}, torch::kLong))),
      CASE(torch::einsum("ij,kj->ik", {x, x}).tril()),
      CASE(torch::cdist(x, x.flip(1))),
      CASE(torch::linalg_solve(gram(x), x)),
      CASE(torch::linalg_cholesky(gram(x)).logdet()),
      CASE(torch::linalg_svdvals(x)),
      CASE(std::get<0>(torch::linalg_eigh(gram(x)))),
      CASE(std::get<1>(torch::linalg_qr(x))),
      CASE(torch::linalg_pinv(x)),
      CASE(torch::matrix_exp(x.narrow(1, 0, 4))),
      CASE(torch::fft::rfft(x).conj().mm(torch::fft::fft(x).narrow(1, 0, 4).mH())),
      CASE(torch::layer_norm(x, {6}) + torch::rms_norm(x, {6}) + torch::mish(x) + torch::gelu(x)),
      CASE(torch::instance_norm(x.view({2, 2, 6}), {}, {}, {}, {}, true, 0.1, 1e-5, true)),
      CASE(torch::_weight_norm(x, x.sum(1, true), 0)),
      CASE(torch::max_pool1d(x.unsqueeze(0), 2) + torch::avg_pool1d(x.unsqueeze(0), 2)),
      CASE(torch::conv1d(x.unsqueeze(0), x.view({2, 4, 3}))),
      CASE(torch::conv3d(x.view({1, 1, 2, 3, 4}), x[0].view({1, 1, 1, 2, 3}))),
      CASE(torch::upsample_bilinear2d(x.view({1, 1, 4, 6}), {5, 5}, false)),
      CASE(torch::grid_sampler(x.view({1, 1, 4, 6}), x.view({1, 4, 3, 2}).tanh(), 0, 0, true)),
      CASE(torch::pixel_shuffle(torch::pad(x.view({1, 4, 2, 3}), {1, 1, 1, 1}, "reflect"), 2)),
      CASE(torch::scaled_dot_product_attention(x.view({1, 2, 2, 6}), x.view({1, 2, 2, 6}),
                                               x.view({1, 2, 2, 6}), {}, 0, true)),
      CASE(torch::binary_cross_entropy_with_logits(x, x.sigmoid().detach())),
      CASE(torch::smooth_l1_loss(x, x.flip(0)) + torch::log_sigmoid(x)),
      CASE(torch::ctc_loss(x.unsqueeze(1).log_softmax(2), indices(x, {1, 2}).unsqueeze(0), {4},
                           {2})),
      CASE(torch::ctc_loss(x.unsqueeze(1).log_softmax(2), indices(x, {1, 2}).unsqueeze(0),
                           torch::tensor({4}), torch::tensor({2}))),
      CASE(x + torch::_efficientzerotensor({6}, x.options().requires_grad(std::nullopt))),
      CASE(x.sgn() + x),
      CASE(torch::autograd::grad({x.tanh().sum()}, {x}, {}, true, /*create_graph=*/true)[0]),
  });
}

TEST_F(Operators, WorkInInferenceMode) {
  const c10::InferenceMode inference;
  expect_as_on_cpu({CASE(x.t().relu().add_(1)), CASE(x.unfold(0, 2, 2).mul_(2))});
}

TEST_F(Operators, DevicesDoNotMix) {
  Tensor x = torch::ones({2, 2}, kGpu);
  const Tensor other = torch::ones({2, 2}, "cuda:1");
  const Tensor host = torch::ones({2, 2});
  Tensor scalar = torch::tensor(2.0);
  EXPECT_THAT([&] { return x + other; },
              ThrowsWith("two devices, cuda:3 and cuda:1! (in aten::add)"));
  EXPECT_THAT([&] { return x * other.sum(); }, ThrowsWith("cuda:3 and cuda:1"));
  EXPECT_THAT([&] { host.mm(x); }, ThrowsWith("cpu and cuda:3"));
  EXPECT_THAT([&] { torch::cat({x, host}); }, ThrowsWith("cuda:3 and cpu"));
  EXPECT_THAT([&] { host.index({x.argmax(0)}); }, ThrowsWith("cpu and cuda:3"));
  EXPECT_THAT([&] { x.index_select(0, torch::tensor({0})); }, ThrowsWith("cuda:3 and cpu"));
  EXPECT_THAT([&] { scalar.add_(x.sum()); }, ThrowsWith("cpu and cuda:3"));
  EXPECT_THAT([&] { torch::addmm(scalar, x, x); }, ThrowsWith("cpu and cuda:3"));
  EXPECT_THAT([&] { x.set_(other); }, ThrowsWith("different device"));
  EXPECT_TRUE(MatchesCpu(scalar * x, host * 2));
}

TEST_F(Operators, OverlappingWritesAreRefusedAsOnTheCpu) {
  const Tensor x = torch::ones({4}, kGpu);
  EXPECT_THAT([&] { x.narrow(0, 0, 3).add_(x.narrow(0, 1, 3)); },
              ThrowsWith("single memory location"));
  EXPECT_THAT([&] { x.narrow(0, 0, 3).copy_(x.narrow(0, 1, 3)); },
              ThrowsWith("single memory location"));
}

TEST_F(Operators, FusedCellsRefuseGatesOfTheWrongWidth) {
  const Tensor x = torch::ones({2, 2}, kGpu);
  EXPECT_THAT([&] { at::_thnn_fused_lstm_cell(x, x, x); }, ThrowsWith("unflatten"));
  EXPECT_THAT([&] { at::_thnn_fused_gru_cell(x, x, x); }, ThrowsWith("unflatten"));
}

TEST_F(Operators, ThoseThatCannotWorkSaySoByName) {
  const Tensor x = torch::ones({2, 2}, kGpu);
  EXPECT_THAT([&] { torch::cudnn_grid_sampler(x, x); },
              ThrowsWith("aten::cudnn_grid_sampler cannot run on a virtual GPU"));
  EXPECT_THAT([&] { x.view({1, -1}).to_sparse_csr(); },
              ThrowsWith("aten::_to_sparse_csr cannot run on a virtual GPU"));
  EXPECT_THAT([&] { torch::histogram(x, 3); }, ThrowsWith("aten::histogram"));
  EXPECT_THAT([&] { x.bitwise_not(); }, ThrowsWith("in aten::bitwise_not on virtual cuda:3"));
}

TEST_F(Operators, TheProgramsOwnRunTheirCpuKernelsWithoutACopy) {
  static const Tensor cached = torch::ones({2});
  static const void* computed = nullptr;
  torch::Library library(torch::Library::DEF, "example", std::nullopt, __FILE__, __LINE__);
  library.def("f(Tensor x) -> Tensor[]");
  library.impl("f", c10::kCPU, [](const Tensor& x) {
    const Tensor doubled = x * 2;
    computed = doubled.data_ptr();
    return std::vector{doubled, cached};
  });

  const auto results = c10::Dispatcher::singleton()
                           .findSchemaOrThrow("example::f", "")
                           .typed<std::vector<Tensor>(const Tensor&)>()
                           .call(torch::ones({2}, kGpu));
  EXPECT_TRUE(MatchesCpu(results[0], cached * 2));
  EXPECT_EQ(results[0].data_ptr(), computed);
  EXPECT_TRUE(MatchesCpu(results[1].add_(2), torch::full({2}, 3.0)));
  EXPECT_EQ(cached.sum().item<float>(), 2);
}

TEST_F(Operators, ABlobNeedsItsDeviceNamed) {
  const Tensor owner = torch::ones({2}, kGpu);
  EXPECT_THAT([&] { torch::from_blob(owner.data_ptr(), {2}, kGpu); }, ThrowsWith("target_device"));
  at::for_blob(owner.data_ptr(), {2}).options(kGpu).target_device(kGpu).make_tensor().mul_(3);
  EXPECT_TRUE(MatchesCpu(owner, torch::full({2}, 3.0)));
}

using Generators = OnFourGpus;

Tensor cpu_draw(uint64_t seed) { return torch::rand({5}, at::detail::createCPUGenerator(seed)); }

TEST_F(Generators, EachDeviceAndProcessHasItsOwn) {
  torch::manual_seed(7);
  torch::dropout(torch::rand({5}, "cuda:0"), 0.5, true);
  {
    const ScopedGpuProcess other(std::make_shared<GpuProcess>(
        std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4}), GpuProcessOptions{.seed = 8}));
    EXPECT_TRUE(MatchesCpu(torch::rand({5}, kGpu), cpu_draw(8)));
  }
  EXPECT_TRUE(MatchesCpu(torch::rand({5}, kGpu), cpu_draw(7)));
  EXPECT_TRUE(torch::rand({5}).equal(cpu_draw(7)));
}

TEST_F(Generators, StateCanBeSavedRestoredAndCloned) {
  at::Generator generator = at::globalContext().defaultGenerator(kGpu);
  torch::manual_seed(7);
  torch::randn({3}, kGpu);
  const Tensor state = generator.get_state();
  const at::Generator clone = generator.clone();
  const Tensor next = torch::randn({3}, kGpu).cpu();

  torch::manual_seed(9);
  generator.set_state(state);
  EXPECT_EQ(generator.current_seed(), 7);
  EXPECT_TRUE(MatchesCpu(torch::randn({3}, kGpu), next));
  EXPECT_TRUE(MatchesCpu(torch::randn({3}, clone, kGpu), next));
}

// 624 numbers are one block of the engine, and a normal draw keeps a second number for the next.
TEST_F(Generators, DigestsAreEqualWhereTheWholeStatesAre) {
  for (const c10::Device device : {c10::Device(at::kCPU), c10::Device(kGpu)}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    std::vector<std::pair<uint64_t, Tensor>> seen;
    const auto note = [&] {
      const uint64_t digest = gpu_internal::digest_of_state(generator);
      const Tensor state = generator.get_state();
      EXPECT_EQ(gpu_internal::digest_of_state(generator), digest);
      for (const auto& [other, its_state] : seen)
        EXPECT_EQ(digest == other, state.equal(its_state)) << device << seen.size();
      seen.emplace_back(digest, state);
    };
    for (const int seed : {1, 2, 1}) {
      torch::manual_seed(seed);
      note();
      for (const int64_t count : {1, 623, 624, 624, 0}) {
        torch::rand({count}, device);
        note();
      }
      for (int draw = 0; draw < 2; ++draw) {
        torch::randn({1}, device);
        note();
      }
    }
  }
}

TEST_F(Generators, MustBeOfTheTensorsKindOfDevice) {
  EXPECT_THAT([] { torch::rand({1}, at::detail::createCPUGenerator(), kGpu); },
              ThrowsWith("Expected a 'cuda' device type for generator but found 'cpu'"));
  EXPECT_THAT([] { torch::rand({1}, at::globalContext().defaultGenerator(kGpu)); },
              ThrowsWith("Expected a 'cpu' device type for generator but found 'cuda'"));
}

}  // namespace
}  // namespace lockstep::test
