#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"

namespace lockstep {

bool TorchrunEnvironment::detect(const Machine& machine) {
  return machine.env("TORCHELASTIC_RUN_ID") ||
         internal::all_set(machine,
                           {"RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"});
}

ClusterFacts TorchrunEnvironment::read(const Machine& machine) const {
  using internal::read_count;
  using internal::read_index;
  ClusterFacts facts{
      .creates_processes_externally = true,
      .global_rank = internal::require_index(machine, "RANK", "torchrun"),
      .local_rank = internal::require_index(machine, "LOCAL_RANK", "torchrun"),
      .node_rank = read_index(machine, {"GROUP_RANK"}).value_or(0),
      .world_size = internal::require_count(machine, "WORLD_SIZE", "torchrun"),
      .local_world_size = read_count(machine, {"LOCAL_WORLD_SIZE"}),
      .num_nodes = read_count(machine, {"GROUP_WORLD_SIZE"}),
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
  };
  facts.allocated_gpus = read_index(machine, {"SLURM_GPUS_ON_NODE"});
  // One task for each agent is how torchrun is meant to run under Slurm, in one step or in one
  // each.
  const auto tasks = machine.env("SLURM_NTASKS");
  if (facts.global_rank == 0 && tasks && tasks != "1" &&
      tasks != std::to_string(facts.num_nodes.value_or(1))) {
    facts.warnings.push_back(
        {"outer_launcher_ignored",
         "torchrun runs inside a Slurm job. Its ranks are used, and Slurm's SLURM_PROCID and "
         "SLURM_NTASKS are ignored."});
  }
  return facts;
}

std::string TorchrunEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("run torchrun with --nproc-per-node={}", per_node);
}

std::string TorchrunEnvironment::how_to_get_nodes(int nodes) const {
  return fmt::format("run torchrun with --nnodes={}", nodes);
}

std::vector<std::string> TorchrunEnvironment::requeue_command(const Machine& machine) const {
  return SlurmEnvironment().requeue_command(machine);
}

}  // namespace lockstep
