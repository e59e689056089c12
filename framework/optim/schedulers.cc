#include "lockstep/framework/optim/schedulers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include <torch/optim.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep {
namespace {

using internal::require;

void set_momentum(torch::optim::OptimizerOptions& options, double momentum) {
  if (auto* sgd = dynamic_cast<torch::optim::SGDOptions*>(&options)) {
    sgd->momentum(momentum);
  } else if (auto* rmsprop = dynamic_cast<torch::optim::RMSpropOptions*>(&options)) {
    rmsprop->momentum(momentum);
  } else if (auto* adam = dynamic_cast<torch::optim::AdamOptions*>(&options)) {
    std::get<0>(adam->betas()) = momentum;
  } else if (auto* adamw = dynamic_cast<torch::optim::AdamWOptions*>(&options)) {
    std::get<0>(adamw->betas()) = momentum;
  } else {
    throw MisconfigurationError(
        "OneCycleLR cycles the momentum, but this optimizer has none. Set cycle_momentum to "
        "false.");
  }
}

}  // namespace

StepLR::StepLR(OptimizerPtr optimizer, StepLROptions options)
    : Scheduler(std::move(optimizer)), options_(options) {
  require(options.step_size > 0, "step_size", options.step_size, "at least 1");
}

double StepLR::next_lr(double current_lr, double /*base_lr*/) const {
  return last_epoch() % options_.step_size == 0 ? current_lr * options_.gamma : current_lr;
}

MultiStepLR::MultiStepLR(OptimizerPtr optimizer, MultiStepLROptions options)
    : Scheduler(std::move(optimizer)), options_(std::move(options)) {
  apply();
}

double MultiStepLR::next_lr(double current_lr, double /*base_lr*/) const {
  return current_lr *
         std::pow(options_.gamma, std::ranges::count(options_.milestones, last_epoch()));
}

ExponentialLR::ExponentialLR(OptimizerPtr optimizer, ExponentialLROptions options)
    : Scheduler(std::move(optimizer)), options_(options) {}

double ExponentialLR::next_lr(double current_lr, double /*base_lr*/) const {
  return current_lr * options_.gamma;
}

CosineAnnealingLR::CosineAnnealingLR(OptimizerPtr optimizer, CosineAnnealingLROptions options)
    : Scheduler(std::move(optimizer)), options_(options) {
  require(options.t_max > 0, "t_max", options.t_max, "at least 1");
}

double CosineAnnealingLR::next_lr(double current_lr, double base_lr) const {
  const auto height = [this](int64_t step) {
    return (1 + std::cos(std::numbers::pi * static_cast<double>(step) / options_.t_max)) / 2;
  };
  const int64_t step = last_epoch();
  // At the bottom of the curve there is no height left to scale.
  if ((step - 1 - options_.t_max) % (2 * options_.t_max) == 0) {
    return current_lr + (base_lr - options_.eta_min) * height(step);
  }
  return options_.eta_min + (current_lr - options_.eta_min) * height(step) / height(step - 1);
}

LinearLR::LinearLR(OptimizerPtr optimizer, LinearLROptions options)
    : Scheduler(std::move(optimizer)), options_(options) {
  require(options.start_factor > 0 && options.start_factor <= 1, "start_factor",
          options.start_factor, "above 0 and at most 1");
  require(options.end_factor >= 0 && options.end_factor <= 1, "end_factor", options.end_factor,
          "from 0 to 1");
  require(options.total_iters > 0, "total_iters", options.total_iters, "at least 1");
  apply();
}

double LinearLR::next_lr(double current_lr, double /*base_lr*/) const {
  if (last_epoch() > options_.total_iters) return current_lr;
  const auto factor = [this](int64_t step) {
    return step < 0 ? 1.0
                    : std::lerp(options_.start_factor, options_.end_factor,
                                static_cast<double>(step) / options_.total_iters);
  };
  return current_lr * factor(last_epoch()) / factor(last_epoch() - 1);
}

OneCycleLR::OneCycleLR(OptimizerPtr optimizer, OneCycleLROptions options)
    : Scheduler(std::move(optimizer)), options_(options) {
  require(options.max_lr > 0, "max_lr", options.max_lr, "above 0");
  require(options.total_steps > 0, "total_steps", options.total_steps, "at least 1");
  require(options.pct_start >= 0 && options.pct_start <= 1, "pct_start", options.pct_start,
          "from 0 to 1");
  apply();
}

double OneCycleLR::along_cycle(double start, double peak, double end) const {
  const auto last_step = static_cast<double>(options_.total_steps - 1);
  const double peak_step = options_.pct_start * static_cast<double>(options_.total_steps) - 1;
  std::vector<std::pair<double, double>> corners = {{0, start}, {peak_step, peak}};
  if (options_.three_phase) corners.emplace_back(2 * peak_step, start);
  corners.emplace_back(last_step, end);

  const double step = std::min(static_cast<double>(last_epoch()), last_step);
  size_t to = 1;
  while (to + 1 < corners.size() && step > corners[to].first) ++to;
  const double length = corners[to].first - corners[to - 1].first;
  double done = length > 0 ? (step - corners[to - 1].first) / length : 1;
  if (options_.anneal_strategy == Annealing::kCos)
    done = (1 - std::cos(std::numbers::pi * done)) / 2;
  return std::lerp(corners[to - 1].second, corners[to].second, done);
}

double OneCycleLR::next_lr(double /*current_lr*/, double /*base_lr*/) const {
  const double start = options_.max_lr / options_.div_factor;
  return along_cycle(start, options_.max_lr, start / options_.final_div_factor);
}

void OneCycleLR::apply() {
  Scheduler::apply();
  apply_momentum();
}

void OneCycleLR::apply_momentum() {
  if (!options_.cycle_momentum) return;
  for (auto& group : optimizer()->param_groups()) {
    set_momentum(group.options(),
                 along_cycle(options_.max_momentum, options_.base_momentum, options_.max_momentum));
  }
}

void OneCycleLR::load_state_dict(const State& state) {
  Scheduler::load_state_dict(state);
  apply_momentum();
}

ReduceLROnPlateau::ReduceLROnPlateau(OptimizerPtr optimizer, ReduceLROnPlateauOptions options)
    : Scheduler(std::move(optimizer)),
      options_(options),
      best_((options.mode == Mode::kMin ? 1 : -1) * std::numeric_limits<double>::infinity()) {
  require(options.factor > 0 && options.factor < 1, "factor", options.factor, "between 0 and 1");
}

void ReduceLROnPlateau::step(double metric) {
  const bool minimizing = options_.mode == Mode::kMin;
  const double margin = minimizing ? -options_.threshold : options_.threshold;
  const double bar =
      options_.threshold_mode == ThresholdMode::kRel ? best_ * (1 + margin) : best_ + margin;
  if (minimizing ? metric < bar : metric > bar) {
    best_ = metric;
    bad_epochs_ = 0;
  } else {
    ++bad_epochs_;
  }
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    bad_epochs_ = 0;
  }
  Scheduler::step();
  if (bad_epochs_ > options_.patience) {
    cooldown_left_ = options_.cooldown;
    bad_epochs_ = 0;
  }
}

double ReduceLROnPlateau::next_lr(double current_lr, double /*base_lr*/) const {
  const double reduced = std::max(current_lr * options_.factor, options_.min_lr);
  return bad_epochs_ > options_.patience && current_lr - reduced > options_.eps ? reduced
                                                                                : current_lr;
}

State ReduceLROnPlateau::state_dict() const {
  State state = Scheduler::state_dict();
  state.set("best", best_);
  state.set("num_bad_epochs", bad_epochs_);
  state.set("cooldown_counter", cooldown_left_);
  return state;
}

void ReduceLROnPlateau::load_state_dict(const State& state) {
  Scheduler::load_state_dict(state);
  best_ = state.get<double>("best");
  bad_epochs_ = state.get<int64_t>("num_bad_epochs");
  cooldown_left_ = state.get<int64_t>("cooldown_counter");
}

}  // namespace lockstep
