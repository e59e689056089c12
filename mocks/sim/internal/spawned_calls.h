// Spawned calls, on simulated processes.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "lockstep/framework/host/internal/spawn_messages.h"

namespace lockstep::test::internal {

class SimulatedProcess;

/// What a process knows as a caller, or as a worker.
struct Spawning {
  std::vector<lockstep::internal::CallOutcome> history;
  std::vector<SimulatedProcess*> workers;  ///< Of the last call.
  SimulatedProcess* failed_worker = nullptr;
  bool waiting = false;

  SimulatedProcess* caller = nullptr;
  const SimulatedProcess* predecessor =
      nullptr;  ///< The worker in the same place of the call before.
  std::optional<lockstep::internal::Assignment> assignment;  ///< Until the worker reaches its call.
  std::optional<lockstep::internal::CallOutcome> outcome;
  std::shared_ptr<void> replay_scope;

  /// It is no rank of the report: a caller, or a worker of an earlier call.
  bool stands_aside = false;
};

/// Host::spawn, for the calling process.
std::string spawn_workers(SimulatedProcess& process, const Spawn& spawn);

/// For a caller whose program ends in the exception that is being handled. If that is its worker's,
/// the worker becomes the cause of the job's failure.
bool passes_on_workers_failure(SimulatedProcess& process);

void on_process_end(SimulatedProcess& process);

}  // namespace lockstep::test::internal
