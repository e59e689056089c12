#include "lockstep/mocks/process/processes.h"

#include <fmt/format.h>
#include <torch/cuda.h>

#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/process/internal/supervisor.h"

namespace lockstep::test {

std::optional<std::string> why_no_real_gpus(int count) {
  const std::string need = "It needs " + lockstep::internal::counted(count, "real GPU");
  if (!lockstep::internal::has_nccl()) {
    return count == 0 ? std::nullopt : std::optional(need + ", and a build with --config=cuda.");
  }
  static const int found = [] {
    internal::Fork counter([](internal::Channel& channel) {
      channel.send(internal::pack(static_cast<int>(torch::cuda::device_count())));
    });
    return internal::unpack<int>(counter.channel().receive().value_or(internal::pack(0)));
  }();
  if (found >= count) return std::nullopt;
  return fmt::format("{}, but this machine has {}.", need, found);
}

Report run_processes(RunMode mode, const Cluster& cluster, const Launch& launch,
                     const std::function<void()>& program, SimulationOptions options) {
  int gpus = 0;
  for (const Node& node : cluster.nodes) gpus += node.gpus;
  if (const auto reason = mode == RunMode::kGpu ? why_no_real_gpus(gpus) : std::nullopt) {
    return {.outcome = Outcome::kMisconfigured, .message = "misconfigured: " + *reason};
  }
  // The supervisor watches each real process, and a stand-in that waits for one is not stuck.
  internal::Supervisor supervisor(mode, std::exchange(options.watchdog, std::chrono::years(1)));
  options.gpus = mode == RunMode::kGpu ? GpuBacking::kHardware : GpuBacking::kSharedWithForks;
  if (mode == RunMode::kGpu) options.checks = false;  // They read tensors where they lie.
  return simulate(cluster, launch, [&] { supervisor.stand_in_for(program); }, options);
}

}  // namespace lockstep::test
