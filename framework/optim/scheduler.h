// The base of learning-rate schedulers. Unlike LibTorch's, they can be saved and resumed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <torch/optim/optimizer.h>

#include "lockstep/framework/state/state.h"

namespace lockstep {

using OptimizerPtr = std::shared_ptr<torch::optim::Optimizer>;

/// As in PyTorch, each rate is worked out from the current one where the formula allows, so that
/// several schedulers on one optimizer combine.
class Scheduler {
 public:
  explicit Scheduler(OptimizerPtr optimizer);
  virtual ~Scheduler() = default;

  /// Names the scheduler in checkpoints and errors.
  virtual std::string name() const = 0;

  void step();
  /// For a scheduler that follows a logged value. Others ignore the value.
  virtual void step(double metric);
  virtual bool follows_metric() const { return false; }

  /// The steps taken so far.
  int64_t last_epoch() const { return last_epoch_; }
  const OptimizerPtr& optimizer() const { return optimizer_; }

  /// The rates themselves are saved with the optimizer.
  virtual State state_dict() const;
  virtual void load_state_dict(const State& state);

 protected:
  /// The rate of a parameter group after last_epoch() steps.
  virtual double next_lr(double current_lr, double base_lr) const = 0;
  /// Sets the rates for last_epoch(). A constructor calls it if step 0 changes them.
  virtual void apply();

 private:
  OptimizerPtr optimizer_;
  std::vector<double> base_lrs_;
  int64_t last_epoch_ = 0;
};

using SchedulerPtr = std::shared_ptr<Scheduler>;

}  // namespace lockstep
