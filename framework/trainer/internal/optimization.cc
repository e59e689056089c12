#include "lockstep/framework/trainer/internal/optimization.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/strategies/sync_batch_norm.h"

namespace lockstep::internal {
namespace {

at::Tensor training_step(RunningJob& job, const Batch& batch) {
  const ScopedAutocast autocast(job.device().type(), job.precision->autocast_dtype());
  std::optional<ScopedSyncBatchNorm> synced;
  if (job.options.sync_batchnorm) synced.emplace(job.data_communicator());
  return job.strategy->training_step(batch, job.position.batch);
}

void zero_gradients(RunningJob& job) {
  for (const OptimizerPtr& optimizer : job.configured.optimizers()) {
    job.call(&Hooks::on_before_zero_grad, *optimizer);
    optimizer->zero_grad();
  }
}

void finish_step(RunningJob& job) {
  for (const OptimizerPtr& optimizer : job.configured.optimizers()) step_optimizer(job, *optimizer);
  job.precision->update_scale();
  count_step(job);
  step_schedulers(job, Interval::kStep, /*on_plateau=*/false);
  step_schedulers(job, Interval::kStep, /*on_plateau=*/true);
}

void clip(RunningJob& job, const torch::optim::Optimizer& optimizer) {
  const double limit = job.options.gradient_clip_val;
  if (job.options.gradient_clip_algorithm == ClipAlgorithm::kValue) {
    clip_gradient_values(parameters_of(optimizer), limit);
  } else {
    clip_gradient_norm(parameters_of(optimizer), job.strategy->gradient_norm(optimizer), limit);
  }
}

}  // namespace

at::Tensor optimize(RunningJob& job, const Batch& batch, PlaceInStep place, CallSite site) {
  const int64_t step = job.global_step();
  const at::Tensor loss = training_step(job, batch);
  if (!job.module().automatic_optimization) {
    if (job.global_step() != step) job.precision->update_scale();
  } else {
    if (place.first) zero_gradients(job);
    if (!job.configured.optimizers().empty()) {
      const int64_t batches = job.options.accumulate_grad_batches;
      backward(job, loss.defined() && batches > 1 ? loss / batches : loss, {.reduce = place.last},
               site);
    }
    if (place.last) finish_step(job);
  }
  return loss.defined() ? loss.detach() : loss;
}

void shadow(RunningJob& job, PlaceInStep place, CallSite site) {
  if (place.first) zero_gradients(job);
  if (place.last) job.vote->post();
  if (!job.configured.optimizers().empty()) job.strategy->shadow_batch(place.last, site);
  if (place.last) finish_step(job);
}

void backward(RunningJob& job, const at::Tensor& loss, const BackwardOptions& options,
              CallSite site) {
  if (job.phase() != Phase::kTrain) throw Error("A backward pass belongs in training_step.");
  if (loss.defined() && loss.numel() != 1) {
    throw Error(fmt::format("The loss must be one number, but has shape {}.", loss.sizes().vec()));
  }
  const ScopedAutocast full_precision(job.device().type(), std::nullopt);
  const at::Tensor scaled = loss.defined() ? job.precision->scale_loss(loss) : loss;
  if (loss.defined()) job.call(&Hooks::on_before_backward, scaled);
  if (loss.defined()) current_host().observer().on_loss(loss);
  if (options.reduce) job.vote->post();
  job.strategy->backward(scaled, options, site);
  if (loss.defined()) job.call(&Hooks::on_after_backward);
}

void step_optimizer(RunningJob& job, torch::optim::Optimizer& optimizer) {
  const ScopedAutocast full_precision(job.device().type(), std::nullopt);
  if (!job.precision->unscale_gradients(parameters_of(optimizer), job.communicator())) return;
  job.call(&Hooks::on_before_optimizer_step, optimizer);
  if (job.options.gradient_clip_val > 0) clip(job, optimizer);
  job.strategy->optimizer_step(optimizer);
}

void count_step(RunningJob& job) {
  Observer& observer = current_host().observer();
  observer.on_global_step(++job.position.global_step);
  const int replicas = job.data_communicator().world_size();
  const int groups = job.communicator().world_size() / replicas;
  observer.on_optimizer_step(job.module(), {job.communicator().rank() % groups, replicas});
}

void step_schedulers(RunningJob& job, Interval interval, bool on_plateau) {
  if (!job.module().automatic_optimization) return;
  const int64_t count = interval == Interval::kStep ? job.global_step() : job.current_epoch() + 1;
  for (const auto& [scheduler, options] : job.configured.schedulers()) {
    if (options.interval != interval || options.reduce_on_plateau != on_plateau ||
        count % options.frequency != 0) {
      continue;
    }
    if (!on_plateau) {
      scheduler->step();
    } else if (const std::optional<double> value = Monitor(options.monitor).latest(job)) {
      scheduler->step(*value);
    }
  }
}

}  // namespace lockstep::internal
