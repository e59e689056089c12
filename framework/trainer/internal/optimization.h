// The optimizer steps of one fit: each batch's step and backward pass, and then the optimizers and
// schedulers.
#pragma once

#include "lockstep/framework/trainer/internal/call.h"
#include "lockstep/framework/trainer/internal/gradient_watch.h"
#include "lockstep/framework/trainer/internal/step_start.h"
#include "lockstep/framework/trainer/internal/stop_vote.h"
#include "lockstep/framework/trainer/internal/token_mean.h"

namespace lockstep::internal {

/// Where a batch stands among those whose gradients accumulate into one optimizer step.
struct PlaceInStep {
  bool first = true;
  bool last = true;
};

class Optimization {
 public:
  /// Once the strategy has wrapped the module. It is the job's until it ends.
  Optimization(Call& job, StopVote& vote);
  Optimization(const Optimization&) = delete;
  Optimization& operator=(const Optimization&) = delete;
  ~Optimization() { job_.set_optimization(nullptr); }

  void begin_step(CallSite site);
  /// Returns the loss, detached.
  at::Tensor run_batch(const Batch& batch, PlaceInStep place, CallSite site);
  /// What a rank without a batch does instead.
  void sit_out(PlaceInStep place, CallSite site);
  /// Once the step's last batch has been counted.
  void end_step() { step_start_.reset(); }
  /// After a failure: puts the job back to where the step began, unless it has been taken.
  void abandon_step();
  /// Runs a hook that may look at the gradients.
  void watching_gradients(const std::function<void()>& hook);

  /// Steps those that have this interval and are due, either the plain ones or those on a plateau.
  void step_schedulers(Interval interval, bool on_plateau);

  /// Runs `action` with the job as it was before the step that is under way, if one is.
  void between_steps(const std::function<void()>& action);

  // For the job's own methods.

  void manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site);
  void manual_step(torch::optim::Optimizer& optimizer);
  at::Tensor gradient_norm();

 private:
  at::Tensor training_step(const Batch& batch);
  at::Tensor run_interleaved(const Batch& batch, PlaceInStep place, CallSite site);
  /// What the backward pass starts from.
  at::Tensor before_backward(const at::Tensor& weighed);
  void backward(const Loss& loss, const at::Tensor& weighed, const BackwardOptions& options,
                CallSite site);
  void begin_backward(bool reduce);
  void after_backward(const Loss& loss, bool reduce, CallSite site);
  void zero_gradients();
  bool unscale(const torch::optim::Optimizer& optimizer);
  /// False if an overflow has skipped the step.
  bool step_optimizer(torch::optim::Optimizer& optimizer);
  void count_step();
  void finish_step();

  Call& job_;
  StopVote& vote_;
  GradientWatch gradient_watch_;
  std::optional<StepStart> step_start_;
  TokenMean token_mean_;
  int64_t batch_size_ = 0;
  bool accumulating_ = false;  ///< The last backward pass was not reduced.
  /// The parameters whose gradients have been unscaled since then, and whether they were finite.
  std::vector<std::pair<at::Tensor, bool>> unscaled_;
  std::vector<const torch::optim::Optimizer*> skipped_;  ///< In this step, after an overflow.
};

}  // namespace lockstep::internal
