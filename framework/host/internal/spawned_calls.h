// Spawned calls, on real processes.
#pragma once

#include <optional>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/framework/host/internal/spawn_messages.h"

namespace lockstep::internal {

/// Each process has one.
class SpawnedCalls {
 public:
  /// Takes this process's assignment, if it was started as a worker.
  SpawnedCalls();

  bool replaying() const { return assignment_.has_value(); }
  /// In a worker, the calls before its own.
  int64_t calls_made() const { return std::ssize(history_); }

  /// With `fork`, the workers are forks of this process, and replay nothing. SIGUSR1 and SIGTERM
  /// are passed on to them.
  std::string spawn(const Spawn& spawn, bool fork, Host& host);

 private:
  std::vector<CallOutcome> history_;
  std::optional<Assignment> assignment_;
  int result_file_ = -1;
  int standard_output_ = -1;
};

}  // namespace lockstep::internal
