// What a job tells its host about its progress. The real host uses it to attribute errors, and the
// harness to build its report.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <torch/nn/module.h>

namespace lockstep {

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

class Observer {
 public:
  virtual ~Observer() = default;

  virtual void on_job_start(const JobFacts& /*facts*/) {}
  /// The training batch with this index in its epoch is about to run.
  virtual void on_train_batch(int64_t /*index*/) {}
  /// This rank has no more training data in this epoch.
  virtual void on_train_data_end(int64_t /*batches*/) {}
  /// The global step has changed, by an optimizer step or by resuming.
  virtual void on_global_step(int64_t /*global_step*/) {}
  /// `fit` is about to return, with the module back on the CPU.
  virtual void on_fit_end(const torch::nn::Module& /*module*/) {}
  /// The last logged values, as a call of the Trainer returns.
  virtual void on_metrics(const std::map<std::string, double>& /*metrics*/) {}
  /// An exception is about to leave the Trainer.
  virtual void on_failure(const std::exception& /*error*/) {}
};

}  // namespace lockstep
