// Whether weights fit a module, asked before anything is changed.
#pragma once

#include "lockstep/framework/checkpoint/weights.h"

namespace lockstep::internal {

/// Throws what load_state_dict would.
void check_state_dict(const torch::nn::Module& module, const State& weights);

}  // namespace lockstep::internal
