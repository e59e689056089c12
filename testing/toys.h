// Small models and random data, for tests in which the model does not matter.
#pragma once

#include <functional>
#include <memory>

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/framework/module/module.h"
#include "lockstep/framework/module/sequential.h"

namespace lockstep::test {

struct RandomDataOptions {
  int64_t samples = 64;
  int64_t inputs = 32;
  int64_t outputs = 2;
  bool classes = false;  ///< Targets are class numbers below `outputs`, and not rows of that width.
  /// Another seed gives other samples of the same function. The default generator is not used.
  uint64_t seed = 0;
};

/// "inputs", and "targets" that a linear model can learn.
Batch random_data(const RandomDataOptions& options = {});

/// Fits its layers to batches of "inputs" and "targets", by mean squared error or, for classes,
/// cross entropy. It logs train_loss, val_loss and test_loss per epoch, and for classes
/// val_accuracy and test_accuracy. Its loaders give random_data() in batches of 2, and its
/// optimizer is SGD at 0.1. Override whatever the test is about.
class ToyModel : public Module {
 public:
  /// Linear(32, 2).
  ToyModel();
  explicit ToyModel(Sequential layers);

  Sequential& net() const { return *net_; }
  at::Tensor loss(const Batch& batch) const;

  at::Tensor training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t /*index*/) override { evaluate("val", batch); }
  void test_step(const Batch& batch, int64_t /*index*/) override { evaluate("test", batch); }
  Batch predict_step(const Batch& batch, int64_t index) override;
  Optimizers configure_optimizers() override;

  /// Only of a ToyModel itself: a subclass must say how it is replicated.
  std::shared_ptr<Module> replicate() const override;

  std::optional<DataLoader> train_dataloader() override;
  DataLoaders test_dataloader() override;

 private:
  void evaluate(const std::string& prefix, const Batch& batch);

  std::shared_ptr<Sequential> net_;
};

/// The hooks that tests look into most, in the order in which they run.
struct HookFunctions {
  using Function = std::function<void(Job&)>;
  Function setup;
  Function on_fit_start;
  Function on_train_start;
  Function on_train_epoch_start;
  Function on_train_batch_start;
  Function on_after_backward;
  Function on_before_optimizer_step;
  Function on_train_batch_end;
  Function on_validation_end;
  Function on_train_epoch_end;
  Function on_train_end;
  Function on_test_start;
};

/// A callback made of lambdas: `callback({.on_train_start = [](Job& job) { ... }})`.
CallbackPtr callback(HookFunctions functions);

}  // namespace lockstep::test
