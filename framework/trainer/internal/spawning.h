// A call under a spawning strategy: what goes from the caller to its workers, and what comes back.
#pragma once

#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// Runs `work` in each worker, and returns the first one's result.
State run_in_workers(Call& job, const std::function<State()>& work);

}  // namespace lockstep::internal
