#include "lockstep/framework/trainer/internal/optimization.h"

#include <map>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/optim/sgd.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/strategies/internal/interleaving.h"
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

/// For a step, and for its backward pass too, which may recompute a part of it.
class ScopedBatchStatistics {
 public:
  ScopedBatchStatistics(const Call& job, int64_t batch_size) {
    if (!job.options().sync_batchnorm) return;
    synced_.emplace(job.data_communicator());
    if (batch_size == 1 && job.data_communicator().world_size() > 1)
      lone_sample_.emplace(job.module());
  }

 private:
  std::optional<ScopedSyncBatchNorm> synced_;
  std::optional<ScopedLoneSample> lone_sample_;
};

void require_one_number(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() == 1) return;
  throw Error(fmt::format("The loss must be one number, but has shape {}.", loss.sizes().vec()));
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
  const ScopedBatchStatistics statistics(job_, batch_size_);
  current_host().observer().on_training_step();
  return job_.strategy().training_step(batch, job_.progress().batch);
}

at::Tensor Optimization::run_batch(const Batch& batch, PlaceInStep place, CallSite site) {
  const int64_t step = job_.global_step();
  const bool optimizes = !job_.optimizers().optimizers().empty();
  unscaled_.clear();
  batch_size_ = batch.size();
  give_tokens(job_.module(), {});
  at::Tensor loss;
  if (!job_.module().automatic_optimization) {
    loss = training_step(batch);
    if (job_.global_step() != step) job_.precision().update_scale();
  } else if (optimizes && InterleavingStrategy::of(job_.strategy()) != nullptr) {
    loss = run_interleaved(batch, place, site);
  } else {
    const Loss taken = take_loss(job_.module(), training_step(batch));
    loss = taken.mean;
    if (place.first) zero_gradients();
    const auto batches = static_cast<double>(job_.options().accumulate_grad_batches);
    if (optimizes) backward(taken, TokenMean::weigh(taken, batches), {.reduce = place.last}, site);
  }
  if (job_.module().automatic_optimization && place.last) finish_step();
  gradient_watch_.end();
  return loss.defined() ? loss.detach() : loss;
}

at::Tensor Optimization::run_interleaved(const Batch& batch, PlaceInStep place, CallSite site) {
  if (place.first) zero_gradients();
  begin_backward(place.last);
  const auto weigh = [this](const Loss& part, double share) {
    const ScopedAutocast full_precision(job_.device().type(), std::nullopt);
    const auto batches = static_cast<double>(job_.options().accumulate_grad_batches);
    return before_backward(TokenMean::weigh(part, batches / share));
  };
  Loss loss;
  {
    const ScopedAutocast autocast(job_.device().type(), job_.precision().autocast_dtype());
    const ScopedBatchStatistics statistics(job_, batch_size_);
    current_host().observer().on_training_step();
    loss = InterleavingStrategy::of(job_.strategy())
               ->interleaved_step(batch, job_.progress().batch,
                                  {weigh, place.last, site, &job_.logs()});
  }
  if (loss.mean.defined()) current_host().observer().on_loss(loss.mean);
  after_backward(loss, place.last, site);
  return loss.mean;
}

void Optimization::sit_out(PlaceInStep place, CallSite site) {
  if (place.first) zero_gradients();
  begin_backward(place.last);
  if (!job_.optimizers().optimizers().empty()) {
    job_.strategy().shadow_batch(place.last, site);
    after_backward({}, place.last, site);
  }
  if (place.last) finish_step();
  gradient_watch_.end();
}

void Optimization::zero_gradients() {
  for (const OptimizerPtr& optimizer : job_.optimizers().optimizers()) {
    job_.notify(&Hooks::on_before_zero_grad, *optimizer);
    optimizer->zero_grad();
  }
}

at::Tensor Optimization::before_backward(const at::Tensor& weighed) {
  if (!weighed.defined()) return weighed;
  require_one_number(weighed);
  at::Tensor scaled = job_.precision().scale_loss(weighed);
  job_.notify(&Hooks::on_before_backward, scaled);
  return scaled;
}

void Optimization::begin_backward(bool reduce) {
  gradient_watch_.end();
  if (reduce) vote_.post();
  accumulating_ = !reduce;
  unscaled_.clear();
}

void Optimization::backward(const Loss& loss, const at::Tensor& weighed,
                            const BackwardOptions& options, CallSite site) {
  gradient_watch_.end();
  const ScopedAutocast full_precision(job_.device().type(), std::nullopt);
  const at::Tensor scaled = before_backward(weighed);
  if (weighed.defined()) current_host().observer().on_loss(weighed);
  begin_backward(options.reduce);
  {
    std::optional<ScopedBatchStatistics> statistics;  // A manual step is within one already.
    if (job_.module().automatic_optimization) statistics.emplace(job_, batch_size_);
    job_.strategy().backward(scaled, options, site);
  }
  after_backward(loss, options.reduce, site);
}

void Optimization::after_backward(const Loss& loss, bool reduce, CallSite site) {
  token_mean_.count(loss);
  if (reduce) {
    // A rank that has sat the step out cannot know.
    const bool counted = job_.joins_uneven_inputs()
                             ? vote_.any(token_mean_.has_counted(), "who has counted tokens")
                             : token_mean_.has_counted();
    token_mean_.finish(counted, job_.optimizers(), job_.data_communicator(), site);
  }
  gradient_watch_.begin();  // A manual step goes on from here, too.
  if (loss.mean.defined()) job_.notify(&Hooks::on_after_backward);
}

void Optimization::manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) {
  const at::Tensor weighed =
      TokenMean::weigh_at_once(take_loss(job_.module(), loss), job_.data_communicator());
  backward({loss}, weighed, {.retain_graph = retain_graph}, site);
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
