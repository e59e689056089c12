#include "lockstep/framework/trainer/internal/step_start.h"

#include <set>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/strategies/internal/placeholder.h"

namespace lockstep::internal {

StepStart::StepStart(Call& job) : position_(job.progress()), totals_(job.logs().training) {
  if (job.options().accumulate_grad_batches == 1) return;
  generators_ = save_generators(job.plan().own_gpus);
  std::set<const void*> seen;
  for (const auto& [path, metric] : outermost_metrics_in(job.module())) {
    if (seen.insert(metric.get()).second)
      metrics_.emplace_back(metric, MetricAccess::copy(*metric));
  }
  // Running statistics are small. What is larger is a mask or a table, and does not change.
  constexpr int64_t kMostElements = 1 << 16;
  for (const at::Tensor& buffer : job.module().buffers()) {
    if (buffer.layout() != at::kStrided || buffer.numel() > kMostElements) continue;
    if (is_placeholder(buffer) || !seen.insert(buffer.unsafeGetTensorImpl()).second) continue;
    buffers_.emplace_back(buffer, buffer.detach().clone());
  }
}

void StepStart::swap(Call& job) {
  std::swap(position_, job.state().position);
  std::swap(totals_, job.logs().training);
  if (generators_) {
    const std::vector<int>& gpus = job.plan().own_gpus;
    load_generators(std::exchange(*generators_, save_generators(gpus)), gpus);
  }
  for (auto& [metric, values] : metrics_) MetricAccess::swap(*metric, values);
  for (auto& [buffer, values] : buffers_)
    buffer.set_data(std::exchange(values, buffer.variable_data()));
}

}  // namespace lockstep::internal
