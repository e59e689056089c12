// What the batches of an optimizer step change before it is taken. A checkpoint holds no gradients,
// so one that is saved among them must show the job as it was when the step began.
#pragma once

#include "lockstep/framework/metrics/internal/metric_access.h"
#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

class StepStart {
 public:
  /// Generators, metrics and buffers cost copies, and are kept only if gradients accumulate.
  explicit StepStart(Call& job);

  int64_t global_step() const { return position_.global_step; }

  /// Exchanges what it has kept for what the job has.
  void swap(Call& job);

 private:
  Progress position_;
  RunningTotals totals_;
  std::optional<State> generators_;
  std::vector<std::pair<std::shared_ptr<Accumulator>, MetricAccess::Values>> metrics_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace lockstep::internal
