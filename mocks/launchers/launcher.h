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

#include "lockstep/mocks/launchers/launch.h"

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

/// Exactly these processes. Each inherits the cluster's variables too.
struct ManualLauncher {
  std::vector<ProcessSpec> processes;
};

using Launcher = std::variant<LocalLauncher, SlurmLauncher, ManualLauncher>;

/// Throws MisconfigurationError where the real launcher would refuse or wait forever, and IoError
/// if a script or manifest cannot be opened.
Launch launch(const Launcher& launcher, const Cluster& cluster, int restart_count = 0);

}  // namespace lockstep::test
