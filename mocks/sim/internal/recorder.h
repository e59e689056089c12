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

 private:
  /// The record, or null once the process has been killed.
  ProcessRecord* live_record();

  Process& process_;
};

}  // namespace lockstep::test::internal
