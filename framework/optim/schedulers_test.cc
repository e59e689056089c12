#include "lockstep/framework/optim/schedulers.h"

#include <gmock/gmock.h>
#include <torch/optim.h>

#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep {
namespace {

using nlohmann::json;

SchedulerPtr make(const json& recorded) {
  const auto sgd = std::make_shared<torch::optim::SGD>(
      std::vector{at::zeros({1})}, torch::optim::SGDOptions(recorded["base_lr"]).momentum(0.9));
  const json& name = recorded["scheduler"];
  const json& a = recorded["args"];
  if (name == "StepLR")
    return std::make_shared<StepLR>(sgd, StepLROptions{a["step_size"], a["gamma"]});
  if (name == "MultiStepLR")
    return std::make_shared<MultiStepLR>(sgd, MultiStepLROptions{a["milestones"], a["gamma"]});
  if (name == "ExponentialLR")
    return std::make_shared<ExponentialLR>(sgd, ExponentialLROptions{a["gamma"]});
  if (name == "CosineAnnealingLR") {
    return std::make_shared<CosineAnnealingLR>(sgd,
                                               CosineAnnealingLROptions{a["T_max"], a["eta_min"]});
  }
  if (name == "LinearLR") {
    return std::make_shared<LinearLR>(
        sgd, LinearLROptions{a["start_factor"], a["end_factor"], a["total_iters"]});
  }
  if (name == "OneCycleLR") {
    return std::make_shared<OneCycleLR>(
        sgd, OneCycleLROptions{a["max_lr"], a["total_steps"], a["pct_start"],
                               a["anneal_strategy"] == "cos" ? Annealing::kCos : Annealing::kLinear,
                               a["cycle_momentum"], a["base_momentum"], a["max_momentum"],
                               a["div_factor"], a["final_div_factor"], a["three_phase"]});
  }
  return std::make_shared<ReduceLROnPlateau>(
      sgd,
      ReduceLROnPlateauOptions{
          a["mode"] == "min" ? Mode::kMin : Mode::kMax, a["factor"], a["patience"], a["threshold"],
          a["threshold_mode"] == "rel" ? ThresholdMode::kRel : ThresholdMode::kAbs, a["cooldown"],
          a["min_lr"], a["eps"]});
}

SchedulerPtr saved_and_loaded(const Scheduler& scheduler, const json& recorded) {
  const auto stored = [](const State& state) { return State(from_bytes(to_bytes(state.value()))); };
  SchedulerPtr copy = make(recorded);
  internal::load_optimizer_state(*copy->optimizer(),
                                 stored(internal::optimizer_state(*scheduler.optimizer())));
  copy->load_state_dict(stored(scheduler.state_dict()));
  return copy;
}

TEST(Schedulers, GivePyTorchsRatesAlsoWhenResumedAtEveryStep) {
  const json cases = test::read_reference("schedulers")["cases"];
  ASSERT_FALSE(cases.empty());
  for (const json& recorded : cases) {
    for (const bool resumed : {false, true}) {
      SchedulerPtr scheduler = make(recorded);
      for (size_t i = 0; i < recorded["lr"].size(); ++i) {
        SCOPED_TRACE(recorded["scheduler"].dump() + " at " + std::to_string(i));
        if (i > 0)
          scheduler->step(recorded.contains("metrics") ? recorded["metrics"][i - 1].get<double>()
                                                       : 0);
        if (resumed) scheduler = saved_and_loaded(*scheduler, recorded);
        const auto& options = static_cast<torch::optim::SGDOptions&>(
            scheduler->optimizer()->param_groups()[0].options());
        const double lr = recorded["lr"][i];
        ASSERT_NEAR(options.lr(), lr, 1e-9 * lr + 1e-15);
        if (recorded.contains("momentum"))
          ASSERT_NEAR(options.momentum(), recorded["momentum"][i], 1e-9);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
