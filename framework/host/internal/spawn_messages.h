// What the caller of a spawned call and its workers tell each other.
#pragma once

#include <string>
#include <vector>

#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/framework/host/spawn.h"

namespace lockstep::internal {

/// What a caller tells a worker.
struct Assignment {
  std::vector<CallOutcome> earlier;
  std::string input;
  Child child;
};

inline constexpr const char* kWorkerNeverArrived =
    "It ended before it reached the spawned call. A worker runs the program again from its start, "
    "which must lead to the same calls.";

}  // namespace lockstep::internal
