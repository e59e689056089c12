#include "lockstep/scenarios/internal/optimizers.h"

#include <torch/optim.h>

#include "lockstep/framework/optim/schedulers.h"
#include "lockstep/framework/optim/warm_up.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/scenarios/internal/fields.h"

namespace lockstep::test::internal {
namespace {

namespace optim = torch::optim;

template <typename Optimizer, typename Options>
OptimizerPtr make(const Json& from, const Module& module, Options options) {
  take(from, "weight_decay", options.weight_decay());
  return std::make_shared<Optimizer>(module.parameters(), options);
}

OptimizerPtr make_optimizer(const Json& from, const Module& module) {
  const std::string kind = from.value("kind", "sgd");
  const double lr = from.value("lr", 0.1);
  if (kind == "adam") return make<optim::Adam>(from, module, optim::AdamOptions(lr));
  if (kind == "adamw") return make<optim::AdamW>(from, module, optim::AdamWOptions(lr));
  return make<optim::SGD>(from, module,
                          optim::SGDOptions(lr).momentum(from.value("momentum", 0.0)));
}

OneCycleLROptions one_cycle(const Json& from) {
  OneCycleLROptions options;
  take(from, "max_lr", options.max_lr);
  take(from, "total_steps", options.total_steps);
  take(from, "pct_start", options.pct_start);
  take_if(from, "anneal_strategy", "linear", options.anneal_strategy, Annealing::kLinear);
  take(from, "cycle_momentum", options.cycle_momentum);
  take(from, "base_momentum", options.base_momentum);
  take(from, "max_momentum", options.max_momentum);
  take(from, "div_factor", options.div_factor);
  take(from, "final_div_factor", options.final_div_factor);
  take(from, "three_phase", options.three_phase);
  return options;
}

ReduceLROnPlateauOptions plateau(const Json& from) {
  ReduceLROnPlateauOptions options;
  take_if(from, "mode", "max", options.mode, Mode::kMax);
  take(from, "factor", options.factor);
  take(from, "patience", options.patience);
  take(from, "threshold", options.threshold);
  take_if(from, "threshold_mode", "abs", options.threshold_mode, ThresholdMode::kAbs);
  take(from, "cooldown", options.cooldown);
  take(from, "min_lr", options.min_lr);
  take(from, "eps", options.eps);
  return options;
}

SchedulerPtr make_scheduler(const Json& from, const OptimizerPtr& optimizer) {
  const std::string kind = from.value("kind", "step");
  if (kind == "step") {
    StepLROptions options;
    take(from, "step_size", options.step_size);
    take(from, "gamma", options.gamma);
    return std::make_shared<StepLR>(optimizer, options);
  }
  if (kind == "multi_step") {
    MultiStepLROptions options;
    take(from, "milestones", options.milestones);
    take(from, "gamma", options.gamma);
    return std::make_shared<MultiStepLR>(optimizer, options);
  }
  if (kind == "exponential") {
    ExponentialLROptions options;
    take(from, "gamma", options.gamma);
    return std::make_shared<ExponentialLR>(optimizer, options);
  }
  if (kind.starts_with("cosine")) {
    CosineAnnealingLROptions options;
    take(from, "t_max", options.t_max);
    take(from, "eta_min", options.eta_min);
    return std::make_shared<CosineAnnealingLR>(optimizer, options);
  }
  if (kind == "linear") {
    LinearLROptions options;
    take(from, "start_factor", options.start_factor);
    take(from, "end_factor", options.end_factor);
    take(from, "total_iters", options.total_iters);
    return std::make_shared<LinearLR>(optimizer, options);
  }
  if (kind == "one_cycle") return std::make_shared<OneCycleLR>(optimizer, one_cycle(from));
  return std::make_shared<ReduceLROnPlateau>(optimizer, plateau(from));
}

}  // namespace

Optimizers make_optimizers(const Json& model, const Module& module) {
  OptimizerPtr optimizer = make_optimizer(section(model, "optimizer"), module);
  if (section(model, "optimizer").value("zero_redundancy", false)) {
    optimizer = std::make_shared<ZeroRedundancyOptimizer>(optimizer, module.job().communicator());
  }
  if (!model.contains("scheduler")) return optimizer;
  const Json& from = model["scheduler"];
  SchedulerOptions options;
  take_if(from, "interval", "step", options.interval, Interval::kStep);
  take(from, "frequency", options.frequency);
  take(from, "monitor", options.monitor);
  SchedulerPtr scheduler = make_scheduler(from, optimizer);
  if (from.contains("warm_up"))
    scheduler = std::make_shared<WarmUp>(scheduler, WarmUpOptions{from["warm_up"].get<int64_t>()});
  return {optimizer, scheduler, options};
}

}  // namespace lockstep::test::internal
