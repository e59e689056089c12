#include "lockstep/framework/optim/scheduler.h"

#include "lockstep/framework/errors.h"

namespace lockstep {

Scheduler::Scheduler(OptimizerPtr optimizer) : optimizer_(std::move(optimizer)) {
  if (!optimizer_) throw MisconfigurationError("A scheduler needs an optimizer, but got null.");
  for (const auto& group : optimizer_->param_groups())
    base_lrs_.push_back(group.options().get_lr());
}

void Scheduler::step() {
  ++last_epoch_;
  apply();
}

void Scheduler::step(double /*metric*/) { step(); }

void Scheduler::apply() {
  auto& groups = optimizer_->param_groups();
  for (size_t i = 0; i < groups.size(); ++i) {
    auto& options = groups[i].options();
    if (i == base_lrs_.size()) base_lrs_.push_back(options.get_lr());  // A group added since.
    options.set_lr(next_lr(options.get_lr(), base_lrs_[i]));
  }
}

State Scheduler::state_dict() const {
  State state;
  state.set("last_epoch", last_epoch_);
  state.set("base_lrs", base_lrs_);
  return state;
}

void Scheduler::load_state_dict(const State& state) {
  last_epoch_ = state.get<int64_t>("last_epoch");
  base_lrs_ = state.get_list<double>("base_lrs");
}

}  // namespace lockstep
