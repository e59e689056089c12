#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"

namespace lockstep {

ClusterFacts LocalEnvironment::read(const Machine& machine) const {
  using internal::read_count;
  using internal::read_index;
  ClusterFacts facts{
      .creates_processes_externally =
          machine.env("LOCAL_RANK") || internal::all_set(machine, {"RANK", "WORLD_SIZE"}),
      .local_rank = read_index(machine, {"LOCAL_RANK"}).value_or(0),
      .node_rank = read_index(machine, {"NODE_RANK", "GROUP_RANK"}).value_or(0),
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
  };
  if (facts.creates_processes_externally) {
    facts.global_rank = read_index(machine, {"RANK"});
    facts.world_size = read_count(machine, {"WORLD_SIZE"});
    facts.local_world_size = read_count(machine, {"LOCAL_WORLD_SIZE"});
  }
  return facts;
}

std::vector<std::string> LocalEnvironment::requeue_command(const Machine& machine) const {
  return SlurmEnvironment().requeue_command(machine);
}

}  // namespace lockstep
