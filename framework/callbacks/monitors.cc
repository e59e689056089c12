#include "lockstep/framework/callbacks/monitors.h"

#include <limits>

#include <fmt/format.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"

namespace lockstep {

void LearningRateMonitor::on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) {
  std::map<std::string, int> seen;
  for (const OptimizerPtr& pointer : job().optimizers().optimizers()) {
    const torch::optim::Optimizer& optimizer = *pointer;
    const std::string type = c10::demangle(typeid(optimizer).name());
    std::string name = "lr-" + type.substr(type.rfind(':') + 1);
    if (const int earlier = seen[name]++; earlier > 0) name += fmt::format("-{}", earlier);
    const auto& groups = optimizer.param_groups();
    for (size_t i = 0; i < groups.size(); ++i) {
      log(groups.size() == 1 ? name : fmt::format("{}/pg{}", name, i + 1),
          groups[i].options().get_lr());
    }
  }
}

GpuMemoryProfile::GpuMemoryProfile(GpuMemoryProfileOptions options) : options_(options) {
  internal::require(options.every_n_batches > 0, "every_n_batches", options.every_n_batches,
                    "at least 1");
}

void GpuMemoryProfile::on_fit_start() {
  if (job().joins_uneven_inputs()) {
    throw MisconfigurationError(
        "GpuMemoryProfile needs every rank at every batch, which join_uneven_inputs rules out.");
  }
  if (job().device().is_cuda()) return;
  throw MisconfigurationError("GpuMemoryProfile needs GPUs, but the job runs on the CPU.");
}

void GpuMemoryProfile::on_train_batch_start(const Batch& /*batch*/, int64_t /*index*/) {
  if (job().progress().total_batches % options_.every_n_batches != 0) return;
  const Plan& plan = job().plan();
  // One maximum carries the largest, the smallest and each GPU of the first node.
  constexpr int kMostGpus = 64;
  constexpr double kAbsent = -std::numeric_limits<double>::infinity();
  std::vector<double> figures(2 + kMostGpus, kAbsent);
  // Where each process sees only its own GPU, all call it 0, and the local rank tells them apart.
  const bool private_gpus = plan.node_gpus == plan.own_gpus;
  for (const int gpu : plan.own_gpus) {
    const auto bytes = static_cast<double>(current_host().gpu_memory(gpu).allocated_bytes);
    const int64_t number =
        gpu + (private_gpus ? job().local_rank() * std::ssize(plan.own_gpus) : 0);
    figures[0] = std::max(figures[0], bytes);
    figures[1] = std::max(figures[1], -bytes);
    if (job().node_rank() == 0 && number < kMostGpus) figures[2 + number] = bytes;
  }
  figures = job().communicator().reduce_numbers(figures, Communicator::Op::MAX, "GPU memory");
  if (options_.mode == GpuMemoryMode::kMinMax) {
    log("max_gpu_allocated_bytes", figures[0]);
    log("min_gpu_allocated_bytes", -figures[1]);
    return;
  }
  for (int gpu = 0; gpu < kMostGpus; ++gpu) {
    if (figures[2 + gpu] >= 0) log(fmt::format("gpu_{}_allocated_bytes", gpu), figures[2 + gpu]);
  }
}

}  // namespace lockstep
