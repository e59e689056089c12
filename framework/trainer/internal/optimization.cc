#include "lockstep/framework/trainer/internal/optimization.h"

#include <map>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/optim/sgd.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/strategies/internal/lone_sample.h"
#include "lockstep/framework/strategies/sync_batch_norm.h"

namespace lockstep::internal {
namespace {

/// As at the start of a warm-up, where float32 may not show a step.
bool is_scheduled_to_rest(const torch::optim::Optimizer& optimizer, const Optimizers& all) {
  constexpr double kNextToNothing = 1e-7;
  const auto schedules_it = [&](const ScheduledRate& rate) {
    return rate.scheduler->optimizer().get() == &optimizer;
  };
  return std::ranges::any_of(all.schedulers(), schedules_it) &&
         std::ranges::any_of(optimizer.param_groups(), [](const auto& group) {
           return group.options().get_lr() < kNextToNothing;
         });
}

}  // namespace

Optimization::Optimization(Call& job, StopVote& vote)
    : job_(job), vote_(vote), gradient_watch_(job) {
  job.set_optimization(this);
}

void Optimization::begin_step(CallSite site) {
  if (job_.module().automatic_optimization) step_start_.emplace(job_);
  job_.strategy().begin_step(site);
}

void Optimization::abandon_step() {
  if (step_start_ && step_start_->global_step() == job_.global_step()) step_start_->swap(job_);
}

void Optimization::between_steps(const std::function<void()>& action) {
  if (!step_start_) return action();
  step_start_->swap(job_);
  const auto back = c10::make_scope_exit([this] { step_start_->swap(job_); });
  action();
}

void Optimization::watching_gradients(const std::function<void()>& hook) {
  gradient_watch_.begin();
  hook();
  gradient_watch_.end();
}

at::Tensor Optimization::training_step(const Batch& batch) {
  const ScopedAutocast autocast(job_.device().type(), job_.precision().autocast_dtype());
  std::optional<ScopedSyncBatchNorm> synced;
  std::optional<ScopedLoneSample> lone_sample;
  if (job_.options().sync_batchnorm) {
    synced.emplace(job_.data_communicator());
    if (batch.size() == 1 && job_.data_communicator().world_size() > 1) {
      lone_sample.emplace(job_.module());
    }
  }
  current_host().observer().on_training_step();
  return job_.strategy().training_step(batch, job_.progress().batch);
}

at::Tensor Optimization::run_batch(const Batch& batch, PlaceInStep place, CallSite site) {
  const int64_t step = job_.global_step();
  unscaled_.clear();
  const at::Tensor loss = training_step(batch);
  if (!job_.module().automatic_optimization) {
    if (job_.global_step() != step) job_.precision().update_scale();
  } else {
    if (place.first) zero_gradients();
    if (!job_.optimizers().optimizers().empty()) {
      const int64_t batches = job_.options().accumulate_grad_batches;
      backward(loss.defined() && batches > 1 ? loss / batches : loss, {.reduce = place.last}, site);
    }
    if (place.last) finish_step();
  }
  gradient_watch_.end();
  return loss.defined() ? loss.detach() : loss;
}

void Optimization::sit_out(PlaceInStep place, CallSite site) {
  if (place.first) zero_gradients();
  if (place.last) vote_.post();
  accumulating_ = !place.last;
  unscaled_.clear();
  if (!job_.optimizers().optimizers().empty()) job_.strategy().shadow_batch(place.last, site);
  if (place.last) finish_step();
}

void Optimization::zero_gradients() {
  for (const OptimizerPtr& optimizer : job_.optimizers().optimizers()) {
    job_.notify(&Hooks::on_before_zero_grad, *optimizer);
    optimizer->zero_grad();
  }
}

void Optimization::backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) {
  if (loss.defined() && loss.numel() != 1) {
    throw Error(fmt::format("The loss must be one number, but has shape {}.", loss.sizes().vec()));
  }
  gradient_watch_.end();
  const ScopedAutocast full_precision(job_.device().type(), std::nullopt);
  const at::Tensor scaled = loss.defined() ? job_.precision().scale_loss(loss) : loss;
  if (loss.defined()) job_.notify(&Hooks::on_before_backward, scaled);
  if (loss.defined()) current_host().observer().on_loss(loss);
  if (options.reduce) vote_.post();
  accumulating_ = !options.reduce;
  unscaled_.clear();
  job_.strategy().backward(scaled, options, site);
  gradient_watch_.begin();  // A manual step goes on from here, too.
  if (loss.defined()) job_.notify(&Hooks::on_after_backward);
}

// Optimizers may share parameters, whose gradients are unscaled once.
bool Optimization::unscale(const torch::optim::Optimizer& optimizer) {
  std::map<const void*, bool> done;
  for (const auto& [each, finite] : unscaled_) done.emplace(each.unsafeGetTensorImpl(), finite);
  std::vector<at::Tensor> parameters = parameters_of(optimizer);
  bool finite = true;
  std::erase_if(parameters, [&](const at::Tensor& each) {
    const auto found = done.find(each.unsafeGetTensorImpl());
    if (found != done.end()) finite &= found->second;
    return found != done.end();
  });
  finite &= job_.precision().unscale_gradients(parameters, job_.communicator());
  for (at::Tensor& each : parameters) unscaled_.emplace_back(std::move(each), finite);
  return finite;
}

bool Optimization::step_optimizer(torch::optim::Optimizer& optimizer) {
  gradient_watch_.end();
  const ScopedAutocast full_precision(job_.device().type(), std::nullopt);
  if (!unscale(optimizer)) return false;
  watching_gradients([&] { job_.notify(&Hooks::on_before_optimizer_step, optimizer); });
  if (const double limit = job_.options().gradient_clip_val; limit > 0) {
    if (job_.options().gradient_clip_algorithm == ClipAlgorithm::kValue) {
      clip_gradient_values(parameters_of(optimizer), limit);
    } else {
      clip_gradient_norm(parameters_of(optimizer), job_.strategy().gradient_norm(optimizer), limit);
    }
  }
  job_.strategy().optimizer_step(optimizer);
  if (!is_scheduled_to_rest(optimizer, job_.optimizers()))
    current_host().observer().on_update(optimizer);
  return true;
}

void Optimization::manual_step(torch::optim::Optimizer& optimizer) {
  step_optimizer(optimizer);
  count_step();
}

void Optimization::finish_step() {
  skipped_.clear();
  for (const OptimizerPtr& optimizer : job_.optimizers().optimizers()) {
    if (!step_optimizer(*optimizer)) skipped_.push_back(optimizer.get());
  }
  job_.precision().update_scale();
  count_step();
  step_schedulers(Interval::kStep, /*on_plateau=*/false);
  step_schedulers(Interval::kStep, /*on_plateau=*/true);
}

void Optimization::count_step() {
  Observer& observer = current_host().observer();
  observer.on_global_step(++job_.state().position.global_step);
  observer.on_optimizer_step(job_.module(), job_.strategy().replicas());
}

at::Tensor Optimization::gradient_norm() {
  if (accumulating_) {
    throw Error(
        "gradient_norm is unknown while gradients accumulate, since the ranks have not added up "
        "theirs yet. Call it in on_before_optimizer_step.");
  }
  const bool watching = gradient_watch_.end();
  std::set<const void*> seen;
  const auto squares_of = [&](std::vector<at::Tensor> parameters) {
    std::erase_if(parameters,
                  [&](auto& each) { return !seen.insert(each.unsafeGetTensorImpl()).second; });
    return job_.strategy()
        .gradient_norm(torch::optim::SGD(parameters, /*lr=*/0))
        .square()
        .to(job_.device());
  };
  std::vector<at::Tensor> parameters;
  parameters.reserve(unscaled_.size());
  for (const auto& [each, finite] : unscaled_) parameters.push_back(each);
  at::Tensor squares = squares_of(parameters);
  for (const OptimizerPtr& optimizer : job_.optimizers().optimizers()) {
    std::ranges::copy(parameters_of(*optimizer), std::back_inserter(parameters));
  }
  squares += squares_of(parameters) / job_.precision().scale_loss(at::ones_like(squares)).square();
  if (watching) gradient_watch_.begin();
  return squares.sqrt();
}

void Optimization::step_schedulers(Interval interval, bool on_plateau) {
  if (!job_.module().automatic_optimization) return;
  const bool by_step = interval == Interval::kStep;
  const int64_t count = by_step ? job_.global_step() : job_.current_epoch() + 1;
  for (const auto& [scheduler, options] : job_.optimizers().schedulers()) {
    if (options.interval != interval || options.reduce_on_plateau != on_plateau ||
        count % options.frequency != 0) {
      continue;
    }
    // A step that an overflow has skipped uses up no rate.
    if (by_step && std::ranges::count(skipped_, scheduler->optimizer().get()) > 0) continue;
    if (!on_plateau) {
      scheduler->step();
    } else if (const std::optional<double> value = Monitor(options.monitor).latest(job_)) {
      scheduler->step(*value);
    }
  }
}

}  // namespace lockstep::internal
