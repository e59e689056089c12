// The base class of what the Trainer trains: a LibTorch module that also says how.
//
//   class Classifier : public lockstep::Module {
//    public:
//     torch::Tensor training_step(const lockstep::Batch& batch, int64_t index) override {
//       return torch::cross_entropy_loss(layer_(batch["x"]), batch["y"]);
//     }
//     lockstep::Optimizers configure_optimizers() override {
//       return torch::optim::SGD(parameters(), 0.1);
//     }
//
//    private:
//     torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(32, 2));
//   };
#pragma once

#include <cstdint>
#include <optional>
#include <source_location>

#include <torch/nn/module.h>

#include "lockstep/framework/data/data_loader.h"
#include "lockstep/framework/module/hooks.h"

namespace lockstep {

namespace internal {
struct TokenAccess;
}  // namespace internal

/// A step that the Trainer needs and that is not overridden throws MisconfigurationError.
class Module : public torch::nn::Module, public Hooks {
 public:
  /// Returns the loss. In a single process, an undefined tensor skips the batch's backward pass.
  virtual at::Tensor training_step(const Batch& batch, int64_t index);
  virtual void validation_step(const Batch& batch, int64_t index);
  virtual void test_step(const Batch& batch, int64_t index);
  /// Returns a tensor, or several by name, with a row for each sample.
  virtual Batch predict_step(const Batch& batch, int64_t index);

  /// Called with the parameters already on their device.
  virtual Optimizers configure_optimizers();

  /// Used when the Trainer is given no loader.
  virtual std::optional<DataLoader> train_dataloader() { return std::nullopt; }
  virtual DataLoaders val_dataloader() { return {}; }
  virtual DataLoaders test_dataloader() { return {}; }
  virtual DataLoaders predict_dataloader() { return {}; }

  /// Runs once per node before setup, while the other ranks wait: the place for downloads.
  virtual void prepare_data() {}
  virtual Batch transfer_batch_to_device(const Batch& batch, at::Device device);

  /// For "dp" and "ddp2": a new module with the same layers. Its values do not matter. It runs
  /// steps on another GPU, and gets no hook.
  virtual std::shared_ptr<Module> replicate() const;

  /// In training_step: the loss is a mean over so many tokens. The optimizer step then follows the
  /// mean over all its tokens, however ranks, microbatches and accumulation divide them. Call it in
  /// every step, on every rank. A tensor of one element spares the wait for its device.
  void count_tokens(const at::Tensor& tokens);
  void count_tokens(int64_t tokens);

  /// If false, training_step itself calls zero_grad, manual_backward and manual_step, and steps its
  /// schedulers.
  bool automatic_optimization = true;

  /// What configure_optimizers returned.
  torch::optim::Optimizer& optimizer(size_t index = 0) const;
  Scheduler& lr_scheduler(size_t index = 0) const;

  /// In manual optimization it clears the optimizers' gradients too, which ZeRO keeps apart from
  /// the module's.
  void zero_grad(bool set_to_none = true) override;

  /// Use these in place of loss.backward() and optimizer.step(), so that gradients are reduced,
  /// scaling is handled, hooks run, and the step is counted.
  void manual_backward(const at::Tensor& loss, bool retain_graph = false,
                       CallSite site = std::source_location::current()) const;
  void manual_step(torch::optim::Optimizer& optimizer) const;

 private:
  friend struct internal::TokenAccess;

  at::Tensor tokens_;
};

}  // namespace lockstep
