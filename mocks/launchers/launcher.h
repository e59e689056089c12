// Fake launchers: which processes the real one would start on a cluster, and with what variables.
//
//   const Launch tasks = launch(SlurmLauncher{.options = "--nodes=2 --ntasks-per-node=4"},
//   cluster);
//
// Options are written as on the real command line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/job_files/launch.h"

namespace lockstep::test {

/// The program once on each node, with NODE_RANK and MASTER_ADDR if there are several.
struct LocalLauncher {};

/// A batch job that has the cluster to itself.
struct SlurmLauncher {
  std::string options;  ///< sbatch's.
  bool srun = true;     ///< If false, the batch script runs the program itself.
  int64_t job_id = 1000;
  /// Options of torchrun, which then is the task. They may refer to the task's variables.
  std::optional<std::string> torchrun;
  /// Device cgroups hide the GPUs that a task was not given, so that its own are numbered from 0.
  bool constrain_devices = false;
  /// A batch script, which is read and never run. It decides `srun` and `torchrun`, and `options`
  /// overrule its directives as sbatch's command line does.
  std::filesystem::path script;
};

/// An agent on each node. The node count, node rank and main address are filled in unless given.
struct TorchrunLauncher {
  std::string options;
};

/// A PyTorchJob named "job", with a pod on each node that has all of the node's GPUs.
struct KubeflowLauncher {
  std::optional<int> workers;           ///< Beside one master. Unset means one on every other node.
  std::optional<std::string> torchrun;  ///< Options of torchrun, which then runs in each pod.
  std::filesystem::path manifest;       ///< A PyTorchJob file, in place of the two above.
};

/// Open MPI's mpirun, on the first node, with every node in its host file. A node that does not
/// state its CPUs has a slot for each GPU, or its share of the ranks if that is more.
struct MpiLauncher {
  std::string options;
};

/// jsrun in an LSF job that has every node.
struct LsfLauncher {
  std::optional<int> tasks_per_node;  ///< Unset means one for each GPU, or one if there are none.
};

/// Exactly these processes. Each inherits the cluster's variables too.
struct ManualLauncher {
  std::vector<ProcessSpec> processes;
};

using Launcher = std::variant<LocalLauncher, SlurmLauncher, TorchrunLauncher, KubeflowLauncher,
                              MpiLauncher, LsfLauncher, ManualLauncher>;

/// Throws MisconfigurationError where the real launcher would refuse or wait forever, and IoError
/// if a script or manifest cannot be opened.
Launch launch(const Launcher& launcher, const Cluster& cluster, int restart_count = 0);

}  // namespace lockstep::test
