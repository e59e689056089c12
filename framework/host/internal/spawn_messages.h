// What the caller of a spawned call and its workers tell each other.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "lockstep/framework/host/spawn.h"

namespace lockstep::internal {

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

}  // namespace lockstep::internal
