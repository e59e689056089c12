// Logs how fast the whole job trains.
//
//   ThroughputMonitor({.tokens_in = [](const Batch& batch) { return batch["input"].numel(); },
//                      .flops_per_step = 6.0 * parameters * tokens_per_step,
//                      .peak_flops = 989e12});
#pragma once

#include <chrono>
#include <deque>
#include <functional>

#include "lockstep/framework/callbacks/callback.h"

namespace lockstep {

struct ThroughputMonitorOptions {
  /// The tokens in one rank's batch. Without it they are not logged.
  std::function<int64_t(const Batch&)> tokens_in;
  /// The operations of one optimizer step on all ranks, forward and backward, without
  /// recomputation.
  double flops_per_step = 0;
  double peak_flops = 0;  ///< Of one device, a second. MFU needs both.
  int64_t window = 50;    ///< The rates are over so many of the latest optimizer steps.
};

/// Logs "samples_per_second" and, as far as it is told, "tokens_per_second", "flops_per_second" and
/// "mfu". It starts no collective and waits for no GPU: it takes each rank's batches to be as large
/// as its own. The first step, which warms up, and validation do not count.
class ThroughputMonitor : public Callback {
 public:
  explicit ThroughputMonitor(ThroughputMonitorOptions options = {});

  void on_train_start() override;
  void on_train_batch_end(const at::Tensor& loss, const Batch& batch, int64_t index) override;
  void on_validation_start() override;
  void on_validation_end() override;

 private:
  /// Totals at the end of a step.
  struct Mark {
    std::chrono::nanoseconds time{};
    int64_t steps = 0;
    int64_t samples = 0;
    int64_t tokens = 0;
  };

  ThroughputMonitorOptions options_;
  Mark now_;
  std::deque<Mark> marks_;
  std::chrono::nanoseconds validating_{};
};

}  // namespace lockstep
