// Optimizer steps that change nothing, by mistake and on purpose.

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

auto StandsStill(const std::string& why) { return HasFinding("parameters_unchanged", Says(why)); }
auto IsNotBlamed() { return AllOf(Completed(), Not(HasFinding("parameters_unchanged"))); }

using Step = std::function<void(nn::Linear& model, torch::optim::SGD& sgd, int step)>;

/// Eight noted steps of a model whose one weight starts at 1.
Report by_hand(const Step& take) {
  return run_ranks({.world_size = 1, .backend = "nccl"}, [&](const Communicator& ranks) {
    nn::Linear model(nn::LinearOptions(1, 1).bias(false));
    nn::init::ones_(model->weight);
    model->to(ranks.device());
    torch::optim::SGD sgd(model->parameters(), 0.1);
    for (int step = 0; step < 8; ++step) {
      sgd.zero_grad();
      take(model, sgd, step);
      note_step(*model);
    }
  });
}

void descend(const at::Tensor& weight, torch::optim::SGD& sgd, double rate = 0.1) {
  weight.square().sum().backward();
  sgd.param_groups()[0].options().set_lr(rate);
  sgd.step();
}

TEST(UpdateCheck, FindsAClonesGradientsFromAnyStepOn) {
  const auto clones_from = [](int first) {
    return by_hand([=](nn::Linear& model, torch::optim::SGD& sgd, int step) {
      descend(step < first ? model->weight : model->clone()->parameters()[0], sgd);
    });
  };
  EXPECT_THAT(clones_from(0), StandsStill("No parameter has a gradient"));
  EXPECT_THAT(clones_from(3), StandsStill("The last 5 optimizer steps"));
  EXPECT_THAT(clones_from(7), IsNotBlamed());
}

TEST(UpdateCheck, FindsGradientsThatNoStepUses) {
  EXPECT_THAT(by_hand([](auto& model, auto& sgd, int) { descend(model->weight, sgd, 0); }),
              StandsStill("There are gradients"));
  EXPECT_THAT(by_hand([](auto& model, auto&, int) { model->weight.sum().backward(); }),
              StandsStill("There are gradients"));
}

TEST(UpdateCheck, AllowsWarmUpDecayOverflowsFreezingAndConvergence) {
  const std::map<std::string, Step> steps{
      {"warm-up",
       [](auto& model, auto& sgd, int i) { descend(model->weight, sgd, i < 6 ? 0 : 0.1); }},
      {"decay",
       [](auto& model, auto& sgd, int i) { descend(model->weight, sgd, i < 2 ? 0.1 : 0); }},
      {"overflow", [](auto& model, auto&, int) { (model->weight * INFINITY).sum().backward(); }},
      {"frozen", [](auto& model, auto&, int) { model->weight.set_requires_grad(false); }},
      {"at the optimum", [](auto& model, auto& sgd, int) { descend(model->weight - 1, sgd); }},
      {"there in one step", [](auto& model, auto& sgd, int) {
         descend(model->weight, sgd, 0.5);
         sgd.zero_grad();
       }}};
  for (const auto& [name, step] : steps) EXPECT_THAT(by_hand(step), IsNotBlamed()) << name;
}

Report fit_with_rate(double rate, TrainerOptions options, bool warms_up = false) {
  options.max_steps = 4;
  return run({.gpus_per_node = 2}, [&] {
    Scripted model(Sequential(nn::Linear(32, 4), nn::Linear(4, 2)));
    model.configure = [&]() -> Optimizers {
      const auto sgd = std::make_shared<torch::optim::SGD>(model.parameters(), rate);
      if (!warms_up) return sgd;
      return {sgd, std::make_shared<LinearLR>(sgd, LinearLROptions{.start_factor = 1e-30})};
    };
    Trainer(quiet(options)).fit(model);
  });
}

TEST(UpdateCheck, FindsARateOfZeroUnderEachStrategy) {
  for (const StrategyOptions& strategy :
       std::vector<StrategyOptions>{{.name = "ddp"},
                                    {.name = "zero", .stage = 2},
                                    {.name = "zero", .stage = 3},
                                    {.name = "pipeline", .balance = {1, 1}}}) {
    SCOPED_TRACE(strategy.name);
    EXPECT_THAT(fit_with_rate(0, {.strategy = strategy}), StandsStill("learning rate of 0"));
    EXPECT_THAT(fit_with_rate(0.1, {.strategy = strategy, .accumulate_grad_batches = 4}),
                IsNotBlamed());
  }
}

TEST(UpdateCheck, AllowsAFitThatEndsInItsWarmUpOrItsOverflows) {
  EXPECT_THAT(fit_with_rate(0.1, {.strategy = "ddp"}, /*warms_up=*/true), IsNotBlamed());
  const auto scaling = std::make_shared<Float16MixedPrecision>(LossScaling{.init_scale = 0x1p60});
  EXPECT_THAT(fit_with_rate(0.1, {.devices = 1, .precision = scaling}), IsNotBlamed());
}

TEST(UpdateCheck, FindsATrainerWhoseGradientsAreClearedBeforeTheStep) {
  const CallbackPtr clear =
      callback({.on_before_optimizer_step = [](Job& job) { job.module().zero_grad(); }});
  EXPECT_THAT(fit_with_rate(0.1, {.devices = 1, .callbacks = {clear}}), StandsStill("zero_grad"));
}

}  // namespace
}  // namespace lockstep::test
