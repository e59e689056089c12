// A scenario whose job is a command of the user's own, and not the Trainer.
#pragma once

#include "lockstep/scenarios/scenario.h"

namespace lockstep::test::internal {

struct SimulateOptions {
  std::vector<std::string> command;
  // In place of the scenario's.
  std::optional<int> nodes;
  std::optional<int> gpus_per_node;
  std::optional<std::string> gpu_memory;
  std::optional<uint64_t> seed;
  bool checks = true;
  bool timeline = false;
  bool keep_going = false;  ///< See guests::CommandOptions.
  Variables env;            ///< For every process, unless the scenario has its own value.
};

struct Simulated {
  ScenarioResult result;
  int status = 0;  ///< The command's.
};

/// It kills every descendant of this process. Throws ScenarioError for a scenario that needs the
/// Trainer, and IoError if the command cannot be started.
Simulated simulate_command(const Scenario& scenario, const SimulateOptions& options);

}  // namespace lockstep::test::internal
