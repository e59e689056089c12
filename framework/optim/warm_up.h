// A linear warm-up, after which any other schedule takes over from its own step 0.
//
//   const auto cosine = std::make_shared<CosineAnnealingLR>(adam, CosineAnnealingLROptions{9'000});
//   return {adam, std::make_shared<WarmUp>(cosine, WarmUpOptions{1'000}), {Interval::kStep}};
#pragma once

#include "lockstep/framework/optim/scheduler.h"

namespace lockstep {

struct WarmUpOptions {
  int64_t steps = 0;
  /// Of the rate with which the other schedule begins. By default 1 / (steps + 1).
  std::optional<double> start_factor;
};

class WarmUp final : public Scheduler {
 public:
  /// `then` must not have stepped, and nothing else may step it.
  WarmUp(SchedulerPtr then, WarmUpOptions options);
  /// The rates stay where the warm-up ends.
  WarmUp(OptimizerPtr optimizer, WarmUpOptions options);

  std::string name() const override { return "WarmUp" + (then_ ? ", " + then_->name() : ""); }
  void step(double metric) override;
  bool follows_metric() const override { return then_ && then_->follows_metric(); }
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  double next_lr(double current_lr, double base_lr) const override;
  void apply() override;

  SchedulerPtr then_;
  WarmUpOptions options_;
  std::optional<double> metric_;
};

}  // namespace lockstep
