#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"

namespace lockstep {

bool DeepSpeedEnvironment::detect(const Machine& machine) {
  return internal::all_set(machine, {"CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "RANK"});
}

ClusterFacts DeepSpeedEnvironment::read(const Machine& machine) const {
  return {
      .creates_processes_externally = true,
      .global_rank = internal::require_index(machine, "RANK", "deepspeed"),
      .local_rank = internal::require_index(machine, "LOCAL_RANK", "deepspeed"),
      .node_rank = internal::require_index(machine, "CROSS_RANK", "deepspeed"),
      .world_size = internal::require_count(machine, "WORLD_SIZE", "deepspeed"),
      .local_world_size = internal::require_count(machine, "LOCAL_SIZE", "deepspeed"),
      .num_nodes = internal::require_count(machine, "CROSS_SIZE", "deepspeed"),
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
      // The launcher shows each worker all of its node's GPUs.
      .private_gpus = false,
  };
}

std::string DeepSpeedEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("run deepspeed with --num_gpus={}", per_node);
}

std::vector<std::string> DeepSpeedEnvironment::requeue_command(const Machine& machine) const {
  return SlurmEnvironment().requeue_command(machine);
}

}  // namespace lockstep
