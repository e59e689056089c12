// Writes what a simulated process's job says about itself into the process's record.
#pragma once

#include "lockstep/framework/host/observer.h"
#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

class Recorder final : public Observer {
 public:
  explicit Recorder(Process& process) : process_(process) {}

  void on_job_start(const JobFacts& facts) override;
  void on_train_batch(int64_t index) override;
  void on_train_data_end(int64_t batches) override;
  void on_global_step(int64_t global_step) override;
  void on_fit_end(const torch::nn::Module& module) override;
  void on_metrics(const std::map<std::string, double>& metrics) override;

  void on_fit_start() override;
  void on_pass_start(const DataPass& pass) override;
  void on_samples(bool training, const Batch& batch, std::span<const int64_t> indices) override;
  void on_pass_end(bool training, bool whole) override;
  void on_loss(const at::Tensor& loss) override;
  void on_optimizer_step(const torch::nn::Module& module, const Replicas& replicas) override;
  void on_noted_step(const torch::nn::Module& module, const StepNotes& notes) override;
  void on_noted_validation(const Batch& batch) override;
  void on_failure(const std::exception& error) override;

 private:
  /// The record, or null once the process has been killed.
  ProcessRecord* live_record();
  /// Null also if the checks are off.
  Probe* live_probe();
  int64_t step() const { return std::max<int64_t>(process_.record.step, 0); }
  int world_size() const { return process_.record.job ? process_.record.job->world_size : 1; }

  Process& process_;
};

}  // namespace lockstep::test::internal
