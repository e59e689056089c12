// Writes what a rank's job says about itself into the rank's record.
#pragma once

#include "lockstep/framework/host/observer.h"
#include "lockstep/mocks/internal/rank/rank.h"

namespace lockstep::test::internal {

class Recorder final : public Observer {
 public:
  explicit Recorder(Rank& rank) : rank_(rank) {}

  void on_job_start(const JobFacts& facts) override;
  void on_train_batch(int64_t index) override;
  void on_train_data_end(int64_t batches) override;
  void on_global_step(int64_t global_step) override;
  void on_fit_end(const torch::nn::Module& module) override;
  void on_metrics(const std::map<std::string, double>& metrics) override;

  void on_fit_start() override {
    if (Probe* probe = live_probe()) probe->on_fit_start();
  }
  void on_pass_start(const DataPass& pass) override {
    if (Probe* probe = live_probe()) probe->on_pass_start(step(), pass);
  }
  void on_samples(bool training, const Batch& batch, std::span<const int64_t> indices) override {
    if (Probe* probe = live_probe()) probe->on_samples(training, batch, indices);
  }
  void on_pass_end(bool training, bool whole) override {
    if (Probe* probe = live_probe()) probe->on_pass_end(training, whole);
  }
  void on_training_step() override {
    if (Probe* probe = live_probe()) probe->on_training_step(rank_.gpus());
  }
  void on_reseed_start() override {
    if (Probe* probe = live_probe()) probe->note_draws();
  }
  void on_reseed_end() override {
    if (Probe* probe = live_probe()) probe->forget_draws(rank_.gpus());
  }
  void on_update(const torch::optim::Optimizer& optimizer) override {
    if (Probe* probe = live_probe()) probe->on_update(optimizer);
  }
  void on_loss(const at::Tensor& loss) override {
    if (Probe* probe = live_probe()) probe->on_loss(step(), loss);
  }
  void on_optimizer_step(const torch::nn::Module& module, const Replicas& replicas) override {
    if (Probe* probe = live_probe()) probe->on_optimizer_step(step(), module, replicas);
  }
  void on_noted_step(const torch::nn::Module& module, const StepNotes& notes) override {
    on_global_step(step() + 1);
    if (Probe* probe = live_probe())
      probe->on_noted_step(step(), module, notes, rank_.record.rank(), world_size());
  }
  void on_noted_validation(const Batch& batch) override {
    if (Probe* probe = live_probe())
      probe->on_noted_validation(step(), batch, rank_.record.rank(), world_size());
  }
  void on_failure(const std::exception& error) override;

 private:
  /// The record, or null once the process has been killed.
  ProcessRecord* live_record();
  /// Null also if the checks are off.
  Probe* live_probe();
  int64_t step() const { return std::max<int64_t>(rank_.record.step, 0); }
  int world_size() const { return rank_.record.job ? rank_.record.job->world_size : 1; }

  Rank& rank_;
};

}  // namespace lockstep::test::internal
