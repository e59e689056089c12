// Puts one node in place of a unit's graph. In the backward pass it builds that graph again.
#pragma once

#include "lockstep/framework/layers/internal/unit_call.h"

namespace lockstep::internal {

/// The node's inputs are the arguments and the parameters that the unit has used, so each gets its
/// gradient once and from the outer graph, as DDP needs.
void run_recomputed(UnitCall& call, Recompute how);

}  // namespace lockstep::internal
