#include "lockstep/framework/optim/warm_up.h"

#include <cmath>

#include "lockstep/framework/internal/require.h"

namespace lockstep {

WarmUp::WarmUp(OptimizerPtr optimizer, WarmUpOptions options)
    : Scheduler(std::move(optimizer)), options_(options) {
  internal::require(options.steps >= 0, "steps", options.steps, "at least 0");
  const double factor = options.start_factor.value_or(1);
  internal::require(factor >= 0 && factor <= 1, "start_factor", factor, "from 0 to 1");
  if (options.steps > 0) Scheduler::apply();
}

WarmUp::WarmUp(SchedulerPtr then, WarmUpOptions options)
    : WarmUp(then ? then->optimizer() : nullptr, options) {
  then_ = std::move(then);
}

double WarmUp::next_lr(double /*current_lr*/, double base_lr) const {
  const auto steps = static_cast<double>(options_.steps);
  return base_lr * std::lerp(options_.start_factor.value_or(1 / (steps + 1)), 1.0,
                             static_cast<double>(last_epoch()) / steps);
}

void WarmUp::step(double metric) {
  metric_ = metric;
  Scheduler::step();
}

void WarmUp::apply() {
  const std::optional<double> metric = std::exchange(metric_, std::nullopt);
  if (last_epoch() <= options_.steps) return Scheduler::apply();
  if (then_) metric ? then_->step(*metric) : then_->step();
}

State WarmUp::state_dict() const {
  State state = Scheduler::state_dict();
  if (then_) state.set("then", then_->state_dict());
  return state;
}

void WarmUp::load_state_dict(const State& state) {
  Scheduler::load_state_dict(state);
  if (then_) then_->load_state_dict(state.get<State>("then"));
}

}  // namespace lockstep
