#include "lockstep/mocks/process/processes.h"

#include <fmt/format.h>
#include <torch/cuda.h>

#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/framework/host/internal/shared_gpu.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/mocks/process/internal/supervisor.h"

namespace lockstep::test {
namespace {

int count_real_gpus() {
  if (!lockstep::internal::has_nccl()) return 0;
  static const int found = [] {
    internal::Fork counter([](internal::Channel& channel) {
      channel.send(internal::pack(static_cast<int>(torch::cuda::device_count())));
    });
    return internal::unpack<int>(counter.channel().receive().value_or(internal::pack(0)));
  }();
  return found;
}

}  // namespace

bool internal::shares_one_gpu(int count) {
  using namespace lockstep::internal;
  return count <= shared_gpu_count(current_variable(kShareGpu)) && count_real_gpus() > 0 &&
         count_real_gpus() < count;
}

std::optional<std::string> why_no_real_gpus(int count) {
  if (count <= 0 || count <= count_real_gpus() || internal::shares_one_gpu(count))
    return std::nullopt;
  const std::string need = "It needs " + lockstep::internal::counted(count, "real GPU");
  if (!lockstep::internal::has_nccl()) return need + ", and a build with --config=cuda.";
  if (count_real_gpus() == 0) return need + ", but this machine has none.";
  return fmt::format("{}, but this machine has {}. With {}={}, its ranks would share one.", need,
                     count_real_gpus(), lockstep::internal::kShareGpu, count);
}

Report run_processes(RunMode mode, const Cluster& cluster, const Launch& launch,
                     const std::function<void()>& program, SimulationOptions options) {
  int gpus = 0;
  for (const Node& node : cluster.nodes) gpus += node.gpus;
  if (const auto reason = mode == RunMode::kGpu ? why_no_real_gpus(gpus) : std::nullopt) {
    return {.outcome = Outcome::kMisconfigured, .message = "misconfigured: " + *reason};
  }
  const bool shared = mode == RunMode::kGpu && internal::shares_one_gpu(gpus);
  // The supervisor watches each real process, and a stand-in that waits for one is not stuck.
  internal::Supervisor supervisor(mode, internal::RealGpus::of_this_machine(shared),
                                  std::exchange(options.watchdog, std::chrono::years(1)));
  options.gpus = mode == RunMode::kGpu ? GpuBacking::kHardware : GpuBacking::kSharedWithForks;
  if (mode == RunMode::kGpu) options.checks = false;  // They read tensors where they lie.
  Report report = simulate(cluster, launch, [&] { supervisor.stand_in_for(program); }, options);
  // Every rank is then on the first GPU, whichever its launcher has given it.
  if (shared)
    std::erase_if(report.findings, [](const Finding& each) { return each.code == "idle_gpus"; });
  return report;
}

}  // namespace lockstep::test
