// What configure_optimizers returns.
//
//   return torch::optim::SGD(parameters(), 0.1);
//   return {generator_optimizer, discriminator_optimizer};
//   return {optimizer, scheduler};
//   return {optimizer, scheduler, {.interval = Interval::kStep}};
//   return {};
#pragma once

#include <concepts>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/framework/optim/scheduler.h"

namespace lockstep {

enum class Interval { kEpoch, kStep };

struct SchedulerOptions {
  Interval interval = Interval::kEpoch;
  int64_t frequency = 1;  ///< Step once in so many intervals.
  /// Step with the monitored value, after validation. Set by itself for ReduceLROnPlateau.
  bool reduce_on_plateau = false;
  std::string monitor = "val_loss";
};

struct ScheduledRate {
  SchedulerPtr scheduler;
  SchedulerOptions options;
};

class Optimizers {
 public:
  Optimizers() = default;
  template <std::derived_from<torch::optim::Optimizer> T>
  Optimizers(T optimizer) : Optimizers(std::make_shared<T>(std::move(optimizer))) {}
  template <std::derived_from<torch::optim::Optimizer> T>
  Optimizers(std::shared_ptr<T> optimizer) {
    add(std::move(optimizer));
  }
  Optimizers(std::initializer_list<OptimizerPtr> optimizers);
  Optimizers(OptimizerPtr optimizer, SchedulerPtr scheduler, SchedulerOptions options = {});

  Optimizers& add(OptimizerPtr optimizer);
  /// Throws MisconfigurationError unless the scheduler's optimizer has been added.
  Optimizers& add(SchedulerPtr scheduler, SchedulerOptions options = {});

  /// In the order in which they were given.
  const std::vector<OptimizerPtr>& optimizers() const { return optimizers_; }
  const std::vector<ScheduledRate>& schedulers() const { return schedulers_; }

 private:
  std::vector<OptimizerPtr> optimizers_;
  std::vector<ScheduledRate> schedulers_;
};

/// The parameters of all of an optimizer's groups, in order.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

}  // namespace lockstep
