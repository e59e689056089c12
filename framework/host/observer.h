// What a job tells its host about its progress. The real host uses it to attribute errors, and the
// harness to build its report.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace lockstep {

class Batch;
class Dataset;

/// What one process resolved, known before it meets the others.
struct JobFacts {
  std::string accelerator;
  std::string strategy;
  std::string backend;  ///< Empty without a process group.
  std::string environment;
  std::string main_address;
  int main_port = 0;
  int world_size = 1;
  int rank = 0;
  int local_rank = 0;
  int node_rank = 0;
  std::vector<int> gpus;  ///< Those that the process drives. The first is its root device.
};

/// Which ranks hold the same parameters as this one.
struct Replicas {
  int group = 0;  ///< The same number on all of them.
  int count = 1;
  /// Of the parameters with these names, only ranks with the same `slice` hold the same values.
  int slice = 0;
  std::span<const std::string> slices;
};

/// One rank's pass over one loader, for training or validation.
struct DataPass {
  bool training = true;
  int64_t epoch = 0;
  int shard = 0;
  int shards = 1;
  Dataset* dataset = nullptr;
  std::optional<int64_t> dataset_size;  ///< Unset for a stream.
  bool shuffled = false;
  bool resumed = false;  ///< It begins partway through the epoch.
  int64_t may_drop = 0;  ///< How many samples all ranks together may leave out on purpose.
};

/// What a hand-written loop can say about a step. Each is optional, and enables more checks.
struct StepNotes {
  at::Tensor loss;
  int64_t epoch = 0;
  std::span<const int64_t> samples;     ///< The dataset's indices of this rank's batch.
  std::optional<int64_t> dataset_size;  ///< Leave it out if an epoch is not meant to cover all.
  bool shuffled = false;
  const Batch* batch = nullptr;

  // With neither of these two, the checks work out from the first step which ranks hold the same
  // parameters.

  /// The ranks that hold all that this one does: its data-parallel group.
  std::vector<int> replicas;
  /// The parameters, or whole submodules, of which only `replicas` hold the same values. Any other
  /// parameter must then be equal on all ranks that have one of its name.
  std::vector<std::string> slices;
};

/// Later releases may add methods.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void on_job_start(const JobFacts& /*facts*/) {}
  /// `fit` is about to put the module on its device.
  virtual void on_fit_start() {}
  /// The training batch with this index in its epoch is about to run.
  virtual void on_train_batch(int64_t /*index*/) {}
  /// This rank has no more training data in this epoch.
  virtual void on_train_data_end(int64_t /*batches*/) {}
  /// The global step has changed, by an optimizer step or by resuming.
  virtual void on_global_step(int64_t /*global_step*/) {}
  virtual void on_pass_start(const DataPass& /*pass*/) {}
  /// `indices` is empty for a stream.
  virtual void on_samples(bool /*training*/, const Batch& /*batch*/,
                          std::span<const int64_t> /*indices*/) {}
  /// `whole` is false if a limit or a stop has cut the pass short.
  virtual void on_pass_end(bool /*training*/, bool /*whole*/) {}
  /// Before its backward pass, and not scaled.
  virtual void on_loss(const at::Tensor& /*loss*/) {}
  /// Follows the on_global_step of an optimizer step.
  virtual void on_optimizer_step(const torch::nn::Module& /*module*/,
                                 const Replicas& /*replicas*/) {}
  /// See note_step and note_validation.
  virtual void on_noted_step(const torch::nn::Module& /*module*/, const StepNotes& /*notes*/) {}
  virtual void on_noted_validation(const Batch& /*batch*/) {}

  /// `fit` is about to return, with the module back on the CPU.
  virtual void on_fit_end(const torch::nn::Module& /*module*/) {}
  /// The last logged values, as a call of the Trainer returns.
  virtual void on_metrics(const std::map<std::string, double>& /*metrics*/) {}
  /// An exception is about to leave the Trainer.
  virtual void on_failure(const std::exception& /*error*/) {}

  /// The module's training_step is about to run.
  virtual void on_training_step() {}
  /// The optimizer has taken a step that should change parameters: no overflow skipped it, and no
  /// scheduler holds its rate at zero. The on_optimizer_step of that step follows.
  virtual void on_update(const torch::optim::Optimizer& /*optimizer*/) {}
  /// Between these two, the strategy changes the random generators. That is no draw of the model's.
  virtual void on_reseed_start() {}
  virtual void on_reseed_end() {}
};

}  // namespace lockstep
