// One training batch: the step, its backward pass, and the optimizers and schedulers.
#pragma once

#include "lockstep/framework/trainer/internal/running_job.h"

namespace lockstep::internal {

/// Where a batch stands among those whose gradients accumulate into one optimizer step.
struct PlaceInStep {
  bool first = true;
  bool last = true;
};

/// Returns the loss, detached.
at::Tensor optimize(RunningJob& job, const Batch& batch, PlaceInStep place, CallSite site);

/// What a rank without a batch does in place of optimize().
void shadow(RunningJob& job, PlaceInStep place, CallSite site);

/// Steps those that have this interval and are due, either the plain ones or those on a plateau.
void step_schedulers(RunningJob& job, Interval interval, bool on_plateau);

// The parts that manual optimization calls one by one.

void backward(RunningJob& job, const at::Tensor& loss, const BackwardOptions& options,
              CallSite site);
void step_optimizer(RunningJob& job, torch::optim::Optimizer& optimizer);
void count_step(RunningJob& job);

}  // namespace lockstep::internal
