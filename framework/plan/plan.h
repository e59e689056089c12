// What a job will do, as seen by one of its processes: the outcome of resolving the Trainer's
// options against the machine and its launcher.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"
#include "lockstep/framework/host/warning.h"

namespace lockstep {

enum class AcceleratorKind { kCpu, kGpu };

enum class PrecisionKind { kFloat32, kFloat64, kBFloat16Mixed, kFloat16Mixed };

/// How a strategy gets its processes when no launcher has started them.
enum class Launching { kNone, kRelaunch, kSpawn };

/// What a strategy needs of the machines. It is all that a Plan is laid out from.
struct StrategyNeeds {
  bool process_group = false;   ///< It may span processes and nodes, which then meet.
  bool several_gpus = false;    ///< One process drives several GPUs, so it cannot run on the CPU.
  bool full_precision = false;  ///< It cannot run under 16-bit mixed precision.
};

/// Names for the needs of Lockstep's own strategies.
enum class Replication { kNone, kDdp, kInProcess, kInProcessAndDdp, kPipeline };

/// What a strategy says of itself before anything is started.
struct StrategyKind {
  std::string name = "single";
  Launching launching = Launching::kNone;
  Replication replication = Replication::kNone;
  int zero_stage = 0;
  /// For a strategy that is like none of those. Where they cannot be met, the job is refused.
  std::optional<StrategyNeeds> own_needs;

  StrategyNeeds needs() const {
    using enum Replication;
    return own_needs.value_or(
        StrategyNeeds{.process_group = replication != kNone && replication != kInProcess,
                      .several_gpus = replication == kInProcess || replication == kInProcessAndDdp,
                      .full_precision = replication == kPipeline});
  }
};

/// Where a process stands in its job, and where the processes meet.
struct Placement {
  int rank = 0;
  int local_rank = 0;
  int node_rank = 0;
  int world_size = 1;
  std::string main_address = "127.0.0.1";
  int main_port = 0;
};

struct Plan {
  AcceleratorKind accelerator = AcceleratorKind::kCpu;
  /// The GPUs that the job uses on this node, as this process numbers them. Empty on the CPU.
  std::vector<int> node_gpus;
  /// Those that this process drives. The first is its root device.
  std::vector<int> own_gpus;
  StrategyKind strategy;
  PrecisionKind precision = PrecisionKind::kFloat32;
  /// "local", "slurm", "torchrun", "kubeflow", "mpi", "lsf", or the name of a user's own.
  std::string environment = "local";
  Placement placement;
  /// Empty if the processes exist already. Otherwise this process must start its node's, and entry
  /// i holds the variables that make a copy of the program resolve to local rank i. A relaunching
  /// process takes entry 0 for itself; a spawning one starts a worker for every entry.
  std::vector<Variables> launch;
  std::vector<Warning> warnings;
};

}  // namespace lockstep
