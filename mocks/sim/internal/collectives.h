// Acts on what the judge decides: blocks and wakes simulated processes, moves values and spends
// time.
#pragma once

#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {

/// Blocks until every rank has joined. Returns null only to a killed process that is unwinding.
std::shared_ptr<Group> join_group(SimulatedProcess& process, const ProcessGroupOptions& options,
                                  std::chrono::milliseconds timeout, bool joins_latest = false);

/// Never blocks. Completes whatever the call was the last to join, once the streams of all members
/// have got there.
void post_call(SimulatedProcess& process, Group& group, const std::shared_ptr<Pending>& pending,
               std::chrono::milliseconds timeout);

}  // namespace lockstep::test::internal
