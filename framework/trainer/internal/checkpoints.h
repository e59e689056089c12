// What a checkpoint of a job holds. docs/checkpoints.md has the format.
#pragma once

#include "lockstep/framework/checkpoint/internal/placed.h"
#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

Placed placed_of(const Call& job);

/// Every rank must call it.
void write_checkpoint(Call& job, SaveRequest request);

/// A checkpoint without its weights, and before any hook has seen it. Every rank must call it, and
/// only rank 0's result is whole.
State gather_job_state(Call& job, CallSite site);

// Parts of one, and their readers, which take the whole checkpoint. None starts a collective.

State state_of_loops(const Call& job);
Progress read_position(const State& checkpoint);
State state_of_callbacks(const Call& job);
void restore_callbacks(const Call& job, const State& checkpoint);

}  // namespace lockstep::internal
