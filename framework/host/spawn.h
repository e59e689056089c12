// What a host needs to run one call of a program in worker processes.
#pragma once

#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"

namespace lockstep {

/// Another copy of this program, to be started with the same arguments.
struct Child {
  int rank = 0;         ///< How errors name it.
  Variables variables;  ///< Set on top of this process's environment.
};

/// Neither threads nor a process that has touched CUDA can fork. So a worker runs the program again
/// from its start, silently and in the caller's environment, until it reaches this call. There it
/// takes its variables, works and exits. Earlier spawned calls return their recorded results.
struct Spawn {
  std::vector<Child> workers;
  /// Called in the caller.
  std::function<std::string()> input;
  /// Called in each worker, with that input.
  std::function<std::string(const std::string&)> work;
};

namespace internal {

/// How a spawned call ended.
struct SpawnOutcome {
  static SpawnOutcome of_result(const std::string& result) { return {"R" + result}; }
  /// Keeps the type of a Lockstep exception. Any other becomes an Error.
  static SpawnOutcome of_failure(int rank, const std::exception_ptr& failure);
  static SpawnOutcome of_failure(int rank, const std::string& message);

  bool failed() const { return !encoded.starts_with('R'); }
  /// Throws the failure, if it is one.
  std::string result() const;

  std::string encoded;  ///< A letter for the type, and then the result or the message.
};

/// What a caller tells a worker.
struct Assignment {
  std::vector<SpawnOutcome> earlier;
  std::string input;
  Child child;
};

inline constexpr const char* kWorkerNeverArrived =
    "It ended before it reached the spawned call. A worker runs the program again from its start, "
    "which must lead to the same calls.";

}  // namespace internal
}  // namespace lockstep
