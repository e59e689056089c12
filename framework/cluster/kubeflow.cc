#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {

bool KubeflowEnvironment::detect(const Machine& machine) {
  // The operator never sets LOCAL_RANK: where it is set, something in the pod has fanned out.
  return internal::all_set(
             machine, {"KUBERNETES_PORT", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}) &&
         !machine.env("LOCAL_RANK");
}

ClusterFacts KubeflowEnvironment::read(const Machine& machine) const {
  constexpr std::string_view kLauncher = "the Kubeflow training operator";
  const int rank = internal::require_index(machine, "RANK", kLauncher);
  const int world_size = internal::require_count(machine, "WORLD_SIZE", kLauncher);
  internal::require_count(machine, "MASTER_PORT", kLauncher);
  ClusterFacts facts{
      .creates_processes_externally = true,
      .global_rank = rank,
      .node_rank = rank,
      .world_size = world_size,
      .local_world_size = 1,
      .num_nodes = world_size,
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
  };
  // nprocPerNode multiplies WORLD_SIZE, but only torchrun starts that many processes.
  const auto pods = internal::parse_integer(machine.env("PET_NNODES").value_or(""));
  if (pods > 0 && pods < world_size) {
    facts.obstacle = fmt::format(
        "Rendezvous expects WORLD_SIZE={} ranks, but the job has {} of one process each. Start the "
        "program with torchrun, or remove nprocPerNode.",
        world_size, internal::counted(*pods, "pod"));
  }
  return facts;
}

std::string KubeflowEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("run torchrun with --nproc-per-node={} in each pod", per_node);
}

std::string KubeflowEnvironment::how_to_get_nodes(int nodes) const {
  return fmt::format("give the PyTorchJob {}", internal::counted(nodes - 1, "Worker replica"));
}

}  // namespace lockstep
