// Tells a process who it is and where rank 0 waits. Lockstep detects the common launchers; for
// another one, subclass ClusterEnvironment and give it to the Trainer:
//
//   class Pbs : public lockstep::ClusterEnvironment {
//    public:
//     std::string name() const override { return "pbs"; }
//     lockstep::ClusterFacts read(const lockstep::Machine& machine) const override {
//       return {.creates_processes_externally = true,
//               .global_rank = std::stoi(machine.env("PBS_VNODENUM").value()), ...};
//     }
//   };
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/host/machine.h"
#include "lockstep/framework/host/warning.h"

namespace lockstep {

/// What a launcher tells one process. Whatever is left unset follows from the Trainer's options.
struct ClusterFacts {
  /// True if every process of the job exists already. If false, the Trainer starts this node's.
  bool creates_processes_externally = false;
  std::optional<int> global_rank;
  int local_rank = 0;
  int node_rank = 0;
  std::optional<int> world_size;
  std::optional<int> local_world_size;  ///< The processes on this node. Nodes may differ.
  std::optional<int> num_nodes;
  std::optional<std::string> main_address;
  std::optional<int> main_port;
  /// The GPUs that a scheduler gave to all of this node's processes together.
  std::optional<int> allocated_gpus;
  /// Whether the GPUs that this process sees are hidden from the others on its node.
  std::optional<bool> private_gpus;
  /// Why the ranks can never meet, and the fix. A strategy with several processes is refused.
  std::string obstacle;
  /// Why the launcher started fewer processes than it was told to elsewhere, and the fix.
  std::string shortfall;
  std::vector<Warning> warnings;
};

class ClusterEnvironment {
 public:
  virtual ~ClusterEnvironment() = default;

  /// A short lower-case name, for messages and reports.
  virtual std::string name() const = 0;

  /// Must not connect to anything. Throws MisconfigurationError, naming the variable and its value,
  /// if one is missing or malformed.
  virtual ClusterFacts read(const Machine& machine) const = 0;

  /// What a user does to get so many processes on each node, or so many nodes. Each is a clause in
  /// the imperative that ends an error message, such as "set --ntasks-per-node=4".
  virtual std::string how_to_get_processes(int per_node) const;
  virtual std::string how_to_get_nodes(int nodes) const;

  /// The program and arguments that put this job back in the scheduler's queue. Empty if there is
  /// no such command.
  virtual std::vector<std::string> requeue_command(const Machine& machine) const;
};

/// The environment of the innermost launcher that started this process, or else the local one.
std::shared_ptr<const ClusterEnvironment> detect_environment(const Machine& machine);

}  // namespace lockstep
