// The points at which the Trainer calls a module and its callbacks. Names and order are
// Lightning's. Every hook runs on every rank.
#pragma once

#include <cstdint>
#include <exception>
#include <source_location>
#include <string>

#include "lockstep/framework/data/batch.h"
#include "lockstep/framework/module/job.h"
#include "lockstep/framework/state/state.h"

namespace lockstep {

class Accumulator;

namespace internal {
class Attachment;
}

class Hooks {
 public:
  virtual ~Hooks() = default;

  /// The job that is calling. Throws Error between the Trainer's calls.
  Job& job() const;

  /// Logs one number, without waiting for its device.
  void log(const std::string& name, const at::Tensor& value, const LogOptions& options = {},
           CallSite site = std::source_location::current()) const;
  void log(const std::string& name, double value, const LogOptions& options = {},
           CallSite site = std::source_location::current()) const;
  /// Logs a metric that is registered in the module: it is computed over all ranks at the end of
  /// the epoch, and then reset. A collection's keys are `name` followed by its members' names.
  void log(const std::string& name, const Accumulator& metric,
           const LogOptions& options = {}) const;

  virtual void setup(Stage /*stage*/) {}
  virtual void teardown(Stage /*stage*/) {}
  virtual void on_fit_start() {}
  virtual void on_fit_end() {}
  virtual void on_sanity_check_start() {}
  virtual void on_sanity_check_end() {}

  virtual void on_train_start() {}
  virtual void on_train_end() {}
  virtual void on_train_epoch_start() {}
  virtual void on_train_epoch_end() {}
  virtual void on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) {}
  /// `loss` is what training_step returned, detached.
  virtual void on_train_batch_end(const at::Tensor& /*loss*/, const Batch& /*batch*/,
                                  int64_t /*index*/) {}
  virtual void on_before_zero_grad(torch::optim::Optimizer& /*optimizer*/) {}
  virtual void on_before_backward(const at::Tensor& /*loss*/) {}
  virtual void on_after_backward() {}
  /// The gradients are reduced and unscaled, and not yet clipped. Under ZeRO and the pipeline a
  /// rank has only a part of them: see Job::gradient_norm.
  virtual void on_before_optimizer_step(torch::optim::Optimizer& /*optimizer*/) {}

  virtual void on_validation_start() {}
  virtual void on_validation_end() {}
  virtual void on_validation_epoch_start() {}
  virtual void on_validation_epoch_end() {}
  virtual void on_validation_batch_start(const Batch& /*batch*/, int64_t /*index*/) {}
  virtual void on_validation_batch_end(const Batch& /*batch*/, int64_t /*index*/) {}

  virtual void on_test_start() {}
  virtual void on_test_end() {}
  virtual void on_test_epoch_start() {}
  virtual void on_test_epoch_end() {}
  virtual void on_test_batch_start(const Batch& /*batch*/, int64_t /*index*/) {}
  virtual void on_test_batch_end(const Batch& /*batch*/, int64_t /*index*/) {}

  virtual void on_predict_start() {}
  virtual void on_predict_end() {}
  virtual void on_predict_epoch_start() {}
  virtual void on_predict_epoch_end() {}
  virtual void on_predict_batch_start(const Batch& /*batch*/, int64_t /*index*/) {}
  virtual void on_predict_batch_end(const Batch& /*outputs*/, const Batch& /*batch*/,
                                    int64_t /*index*/) {}

  /// May add keys of its own. Rank 0's are the ones saved. To show it a sharded job's tensors,
  /// rank 0 must hold them all at once, which it otherwise never does.
  virtual void on_save_checkpoint(State& /*checkpoint*/) {}
  virtual void on_load_checkpoint(const State& /*checkpoint*/) {}
  /// The exception goes on to the Trainer's caller afterwards. Other ranks may not have it, so this
  /// must start no collective.
  virtual void on_exception(const std::exception& /*error*/) {}

 private:
  friend class internal::Attachment;
  friend class Module;

  Job* job_ = nullptr;
};

}  // namespace lockstep
