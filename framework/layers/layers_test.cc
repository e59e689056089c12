// Units, recomputation and tensors without storage, in one process.

#include <random>

#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

using lockstep::internal::hollow_of;

struct Counter {
  int calls = 0;
};

struct Odd : nn::Module {
  std::tuple<at::Tensor, int> forward(const std::vector<at::Tensor>& xs, const std::string& word) {
    return {layer(xs[0]) + xs[1], static_cast<int>(word.size())};
  }
  void forward(Counter& counter) { ++counter.calls; }
  at::Tensor forward(std::unique_ptr<at::Tensor> x) { return layer(*x); }
  nn::Linear layer = register_module("layer", nn::Linear(2, 2));
};

TEST(Unit, IsThePlainModuleWithAnySignature) {
  Unit<Odd> odd;
  const at::Tensor x = torch::randn({3, 2});
  EXPECT_THAT(odd->named_parameters().keys(), ElementsAre("layer.weight", "layer.bias"));
  Counter counter;
  odd(counter);
  EXPECT_EQ(counter.calls, 1);
  EXPECT_TRUE(odd(std::make_unique<at::Tensor>(x)).equal(odd->layer(x)));

  recompute(*odd, Recompute::kFull);
  const auto [sum, letters] = odd(std::vector{x, x}, "four");
  EXPECT_TRUE(sum.equal(odd->layer(x) + x));
  EXPECT_EQ(letters, 4);
  EXPECT_THAT([&] { odd(counter); }, Refuses("Odd", "may be changed"));

  nn::Sequential list(Unit<nn::Linear>(2, 5), nn::ReLU());
  EXPECT_EQ(list->forward(x).size(1), 5);
  Unit<nn::TransformerEncoderLayer> with_defaults(nn::TransformerEncoderLayerOptions(2, 1));
  EXPECT_EQ(with_defaults(x.unsqueeze(1)).size(0), 3);
  EXPECT_THAT([] { recompute(*nn::Linear(1, 1), Recompute::kFull); }, Refuses("has none"));
}

struct Noisy : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    ++calls;
    const at::Tensor h = norm(dropout(first(x.relu_().unsqueeze(1)).relu_().squeeze(1)));
    return second(h) * at::rand_like(x);
  }
  int calls = 0;
  nn::Linear first = register_module("first", nn::Linear(4, 6));
  nn::Dropout dropout = register_module("dropout", nn::Dropout(0.5));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(6));
  nn::Linear second = register_module("second", nn::Linear(6, 4));
};

TEST(Recomputation, ChangesNoGradientBufferOrRandomNumber) {
  for (const std::optional<at::ScalarType> narrow :
       {std::optional<at::ScalarType>(), {at::kBFloat16}}) {
    const auto pass = [&](Recompute how) {
      torch::manual_seed(0);
      Unit<Noisy> unit;
      recompute(*unit, how);
      const at::Tensor x = torch::randn({5, 4}).requires_grad_();
      at::Tensor loss;
      {
        const ScopedAutocast autocast(at::kCPU, narrow);
        loss = unit(unit(x * 2)).square().sum();
      }
      loss.backward();
      EXPECT_EQ(unit->calls, how == Recompute::kNone ? 2 : 4);
      std::vector<at::Tensor> all = unit->buffers();
      for (const at::Tensor& each : unit->parameters()) all.push_back(each.grad());
      all.insert(all.end(), {x.grad(), torch::rand({2})});
      return flat(all);
    };
    EXPECT_TRUE(pass(Recompute::kFull).equal(pass(Recompute::kNone)));
    EXPECT_TRUE(pass(Recompute::kSelective).equal(pass(Recompute::kNone)));
  }
}

TEST(Recomputation, RefusesAGradientThatItWouldLose) {
  struct Leaky : nn::Module {
    at::Tensor forward(const at::Tensor& x) {
      kept = x.square();
      return hidden.defined() ? x * hidden : x * 2;
    }
    at::Tensor kept;
    at::Tensor hidden;
  };
  Unit<Leaky> unit;
  recompute(*unit, Recompute::kFull);
  const at::Tensor x = torch::ones({2}).requires_grad_();
  unit(x).sum().backward();
  EXPECT_THAT([&] { (unit(x) + unit->kept).sum().backward(); },
              Refuses<std::exception>("did not return"));
  unit->hidden = x * 3;
  EXPECT_THAT([&] { unit(x); }, Refuses("neither a parameter nor among its arguments"));
}

TEST(WithoutStorage, KeepsTheUsualInitializersHollowAndDrawsWhatTheyAskFor) {
  torch::manual_seed(0);
  const ScopedWithoutStorage scope;
  nn::Linear linear(400, 300);
  nn::Conv2d convolution(3, 4, 5);
  nn::Embedding huge(1 << 24, 1 << 20);
  const at::Tensor scaled = (torch::randn({500, 200}) * 0.02 + 1).to(at::kDouble);
  const at::Tensor ones = torch::ones({2, 3}).mul_(4);
  for (const at::Tensor& each : {linear->weight, convolution->weight, huge->weight, scaled, ones})
    EXPECT_THAT(hollow_of(each), NotNull());

  EXPECT_NEAR(linear->weight.abs().max().item<double>(), 1 / std::sqrt(400), 1e-4);
  EXPECT_NEAR(scaled.std().item<double>(), 0.02, 3e-4);
  EXPECT_NEAR(scaled.mean().item<double>(), 1, 3e-4);
  EXPECT_EQ(scaled.scalar_type(), at::kDouble);
  EXPECT_EQ(ones.sum().item<double>(), 24);
  EXPECT_FALSE(scaled.slice(0, 0, 100).equal(scaled.slice(0, 327, 427)));
}

TEST(WithoutStorage, AnyOtherUseGivesTheValuesToEveryAlias) {
  const ScopedWithoutStorage scope;
  nn::Embedding padded(nn::EmbeddingOptions(5, 3).padding_idx(2));
  EXPECT_EQ(padded->weight.eq(0).all(1).nonzero().item<int64_t>(), 2);
  const at::Tensor mask = torch::ones({3, 3}).tril();
  EXPECT_EQ(mask.sum().item<double>(), 6);
  nn::Linear linear(3, 2);
  const at::Tensor alias = linear->weight.detach();
  (linear->weight * 2).sum().backward();
  EXPECT_TRUE(linear->weight.grad().eq(2).all().item<bool>());
  alias.add_(torch::arange(3));
  EXPECT_TRUE(alias.equal(linear->weight));
}

TEST(WithoutStorage, EveryPartIsThatOfTheWhole) {
  std::mt19937 random(1);
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random() % (most - least + 1));
  };
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<int64_t> sizes{between(1, 300), between(1, 700)};
    if (trial % 2 == 0) sizes = {between(1, 90), between(1, 40), between(1, 70)};
    const at::Tensor tensor = without_storage([&] { return torch::rand(sizes).mul_(3); });
    Part part = Part::all_of(sizes);
    const int64_t dim = between(0, std::ssize(sizes) - 1);
    part.block.offsets[dim] = between(0, sizes[dim] - 1);
    part.block.sizes[dim] = between(1, sizes[dim] - part.block.offsets[dim]);
    part.end = between(0, c10::multiply_integers(part.block.sizes));
    part.begin = between(0, part.end);
    const at::Tensor own = hollow_of(tensor)->recipe(part, hollow_of(tensor)->seed);
    const at::Tensor run = tensor.narrow(dim, part.block.offsets[dim], part.block.sizes[dim])
                               .flatten()
                               .slice(0, part.begin, part.end);
    ASSERT_TRUE(own.equal(run) && part.cut_from(tensor).equal(run)) << trial;
  }
}

TEST(WarmUp, RisesLinearlyAndThenHandsOverToAnySchedule) {
  const auto make = [](const OptimizerPtr& sgd) {
    const auto halving = std::make_shared<ExponentialLR>(sgd, ExponentialLROptions{0.5});
    return WarmUp(halving, {.steps = 3});
  };
  const auto sgd = std::make_shared<torch::optim::SGD>(std::vector{torch::ones({1})}, 8);
  WarmUp schedule = make(sgd);
  std::vector<double> rates;
  for (int i = 0; i < 6; ++i, schedule.step())
    rates.push_back(sgd->param_groups()[0].options().get_lr());
  EXPECT_THAT(rates, ElementsAre(2, 4, 6, 8, 4, 2));

  const auto other = std::make_shared<torch::optim::SGD>(std::vector{torch::ones({1})}, 8);
  WarmUp resumed = make(other);
  resumed.load_state_dict(schedule.state_dict());
  other->param_groups()[0].options().set_lr(1);
  resumed.step();
  EXPECT_EQ(other->param_groups()[0].options().get_lr(), 0.5);
}

}  // namespace
}  // namespace lockstep::test
