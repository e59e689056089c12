// Launching, strategies and precision for a loop of your own, as Lightning Fabric offers them.
//
//   lockstep::Fabric fabric({.strategy = lockstep::StrategyOptions{.name = "mesh", .tensor = 2}});
//   fabric.setup(model);
//   const auto adam = std::make_shared<torch::optim::AdamW>(model->parameters());
//   fabric.setup(adam);
//   for (const Batch& batch : my_share_of_the_data) {
//     fabric.forward_backward(batch, [&](const Batch& part) { return loss_of(model, part); });
//     fabric.clip_gradients(*adam, 1.0);
//     fabric.step(*adam);
//   }
#pragma once

#include <memory>

#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep {

/// As the Trainer's. Strategies that spawn, and dp, are refused.
struct FabricOptions {
  Choice<Accelerator> accelerator = "auto";
  Devices devices;
  std::optional<int> num_nodes;
  StrategyChoice strategy = "auto";
  Choice<Precision> precision = 32;
  std::shared_ptr<const ClusterEnvironment> environment;
};

struct FabricBackward {
  /// More batches follow before the optimizer's step, whose gradient is the mean over them all.
  bool accumulate = false;
};

/// Every rank must make the same calls. It serves one module.
class Fabric {
 public:
  /// Starts the other processes, unless a launcher has, and meets them.
  explicit Fabric(FabricOptions options = {});
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  /// It makes no collective, so unless release() has been called, divided weights are lost.
  ~Fabric();

  const Communicator& communicator() const;
  /// The ranks among which the data must be divided. The others need the same batches.
  const Communicator& data_communicator() const;
  at::Device device() const;
  bool is_global_zero() const { return communicator().rank() == 0; }

  /// Puts this rank's part of the module on its device.
  void setup(std::shared_ptr<torch::nn::Module> module);
  template <typename T>
  void setup(const torch::nn::ModuleHolder<T>& module) {
    setup(module.ptr());
  }
  /// Once, with all the optimizers and schedulers, made after the module has been set up.
  void setup(Optimizers optimizers, CallSite site = std::source_location::current());

  /// Moves the batch to the device, runs `step` on it under autocast, and differentiates the loss
  /// that it returns. A pipeline runs it once for each microbatch. Returns the batch's loss.
  at::Tensor forward_backward(const Batch& batch,
                              const std::function<at::Tensor(const Batch&)>& step,
                              const FabricBackward& options = {},
                              CallSite site = std::source_location::current());
  /// In place of loss.backward(), where there is no pipeline.
  void backward(const at::Tensor& loss, const FabricBackward& options = {},
                CallSite site = std::source_location::current());
  /// Before the backward pass, as Module::count_tokens.
  void count_tokens(const at::Tensor& tokens);
  void count_tokens(int64_t tokens);
  /// For a forward pass of your own.
  [[nodiscard]] ScopedAutocast autocast() const;

  /// Returns the norm of all ranks' gradients before clipping.
  at::Tensor clip_gradients(const torch::optim::Optimizer& optimizer, double max_norm);
  /// Steps it and clears its gradients. False if a float16 overflow has skipped the step.
  bool step(torch::optim::Optimizer& optimizer, CallSite site = std::source_location::current());

  /// Runs `action` without gradients and under autocast. Within it, ranks with different data may
  /// call the module different numbers of times.
  void evaluate(const std::function<void()>& action);

  /// Saves the module, the optimizers, the schedulers, the generators and rank 0's `extras`.
  void save(const std::filesystem::path& path, const State& extras = {},
            CheckpointFormat format = CheckpointFormat::kSingle,
            CallSite site = std::source_location::current());
  /// Restores what any strategy has saved, and returns the extras. Until optimizers have been set
  /// up, it loads only the weights.
  State load(const std::filesystem::path& path);

  /// Hands the module back on the CPU, as the end of `fit` does.
  void release();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
