#include "lockstep/testing/ranks.h"

#include <c10/core/DeviceGuard.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/shared_gpu.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {

Report run_ranks(const RanksOptions& options,
                 const std::function<void(const Communicator&)>& body) {
  constexpr int kRanksPerNode = 8;
  const bool gpus = options.backend == "nccl";
  ManualLauncher launcher;
  for (int rank = 0; rank < options.world_size; ++rank) {
    launcher.processes.push_back(
        {.node = rank / kRanksPerNode, .env = {{"RANK", std::to_string(rank)}}});
  }
  return run({.mode = options.mode,
              .nodes = (options.world_size + kRanksPerNode - 1) / kRanksPerNode,
              .gpus_per_node = gpus ? std::min(options.world_size, kRanksPerNode) : 0,
              .launcher = launcher,
              .seed = options.seed,
              .watchdog = options.watchdog},
             [&] {
               Host& host = current_host();
               const int rank = std::stoi(*host.env("RANK"));
               const int gpu = host.env(lockstep::internal::kShareGpu) ? 0 : rank % kRanksPerNode;
               const at::Device device =
                   gpus ? at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu)) : at::kCPU;
               const c10::DeviceGuard current(device);
               body(Communicator(host.init_process_group({.backend = options.backend,
                                                          .rank = rank,
                                                          .world_size = options.world_size,
                                                          .main_address = "node0"}),
                                 device));
             });
}

}  // namespace lockstep::test
