// Turns the Trainer's options and the facts of a machine into a Plan.
//
//   const Plan plan = resolve({.accelerator = "gpu", .devices = {1, 3}, .strategy = "ddp"}, host);
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lockstep/framework/cluster/cluster_environment.h"
#include "lockstep/framework/devices/devices.h"
#include "lockstep/framework/host/machine.h"
#include "lockstep/framework/plan/plan.h"

namespace lockstep {

/// The options that decide where a job runs. Names may be in any letter case.
struct Request {
  /// "auto", "cpu" or "gpu". A strategy's name, the older spelling, yields to `strategy`.
  std::string accelerator = "auto";
  Devices devices;
  Devices gpus;
  std::optional<int> num_nodes;  ///< Unset means whatever the launcher says.
  std::string strategy = "auto";
  std::optional<StrategyKind> own_strategy;  ///< Of a user's strategy object: used as given.
  std::string precision = "32";
  std::shared_ptr<const ClusterEnvironment> environment;  ///< Null means the detected one.
};

/// Changes nothing and connects to nothing. Throws MisconfigurationError, naming the settings that
/// conflict and the fix.
Plan resolve(const Request& request, const Machine& machine);

}  // namespace lockstep
