// Lays a job's processes over nodes and devices.
#pragma once

#include <optional>

#include "lockstep/framework/cluster/cluster_environment.h"
#include "lockstep/framework/devices/devices.h"
#include "lockstep/framework/devices/internal/selection.h"
#include "lockstep/framework/host/machine.h"
#include "lockstep/framework/plan/plan.h"

namespace lockstep::internal {

/// What the user asked for, and what the launcher did.
struct Situation {
  const Machine& machine;
  const ClusterEnvironment& environment;
  ClusterFacts facts;
  DeviceSelection devices;
  std::optional<int> num_nodes;
};

/// Each fills in the GPUs, placement and launch of a plan whose accelerator and strategy are set.
///
/// For a strategy that runs in this process alone.
void lay_out_one_process(const Situation& situation, Plan& plan);
/// For a process that starts the others on its node.
void lay_out_own_launch(const Situation& situation, Plan& plan);
/// For one of several processes that exist already.
void lay_out_existing_launch(const Situation& situation, Plan& plan);

}  // namespace lockstep::internal
