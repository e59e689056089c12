// The state of a rank's default random generators: the CPU's, and those of the GPUs that it drives.
#pragma once

#include <vector>

#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

State save_generators(const std::vector<int>& gpus);

/// GPUs go by position, since a resumed job may get others.
void load_generators(const State& state, const std::vector<int>& gpus);

/// A stream that follows from `state`, and is another for each rank.
State derive_generators(const State& state, int rank);

/// Moves the generators on to such a stream.
void fork_generators(int rank, const std::vector<int>& gpus);

}  // namespace lockstep::internal
