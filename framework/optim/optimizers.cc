#include "lockstep/framework/optim/optimizers.h"

#include <algorithm>

#include "lockstep/framework/internal/require.h"

namespace lockstep {

Optimizers::Optimizers(std::initializer_list<OptimizerPtr> optimizers) {
  for (const OptimizerPtr& optimizer : optimizers) add(optimizer);
}

Optimizers::Optimizers(OptimizerPtr optimizer, SchedulerPtr scheduler, SchedulerOptions options) {
  add(std::move(optimizer)).add(std::move(scheduler), std::move(options));
}

Optimizers& Optimizers::add(OptimizerPtr optimizer) {
  if (!optimizer) throw MisconfigurationError("configure_optimizers returned a null optimizer.");
  optimizers_.push_back(std::move(optimizer));
  return *this;
}

Optimizers& Optimizers::add(SchedulerPtr scheduler, SchedulerOptions options) {
  if (!scheduler) throw MisconfigurationError("configure_optimizers returned a null scheduler.");
  internal::require(options.frequency > 0, "frequency", options.frequency, "at least 1");
  if (std::ranges::find(optimizers_, scheduler->optimizer()) == optimizers_.end()) {
    throw MisconfigurationError("The " + scheduler->name() +
                                " drives an optimizer that configure_optimizers does not return.");
  }
  options.reduce_on_plateau |= scheduler->follows_metric();
  schedulers_.push_back({std::move(scheduler), std::move(options)});
  return *this;
}

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return parameters;
}

}  // namespace lockstep
