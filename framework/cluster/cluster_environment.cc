#include "lockstep/framework/cluster/cluster_environment.h"

#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {

std::string ClusterEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("start {} on each node", internal::counted(per_node, "process"));
}

std::string ClusterEnvironment::how_to_get_nodes(int nodes) const {
  return fmt::format("start the job on {}", internal::counted(nodes, "node"));
}

std::vector<std::string> ClusterEnvironment::requeue_command(const Machine& /*machine*/) const {
  return {};
}

// Variables are inherited, so a process carries those of every launcher around it. The order here
// is the order in which they nest: torchrun runs under anything, and mpirun under a scheduler.
std::shared_ptr<const ClusterEnvironment> detect_environment(const Machine& machine) {
  if (machine.env(internal::kSelfLaunched)) return std::make_shared<LocalEnvironment>();
  if (TorchrunEnvironment::detect(machine)) return std::make_shared<TorchrunEnvironment>();
  if (DeepSpeedEnvironment::detect(machine)) return std::make_shared<DeepSpeedEnvironment>();
  // jsrun sets Open MPI's variables beside its own, which say more.
  const bool lsf = LsfEnvironment::detect(machine);
  if (MpiEnvironment::detect(machine) && !lsf) return std::make_shared<MpiEnvironment>();
  if (SlurmEnvironment::detect(machine)) return std::make_shared<SlurmEnvironment>();
  if (lsf) return std::make_shared<LsfEnvironment>();
  if (KubeflowEnvironment::detect(machine)) return std::make_shared<KubeflowEnvironment>();
  return std::make_shared<LocalEnvironment>();
}

}  // namespace lockstep
