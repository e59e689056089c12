// Backends move memory, not indices. A tensor that is transposed, or has gaps, is what shows it.
#pragma once

#include <optional>

#include "lockstep/framework/host/warning.h"
#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

/// Replaces each tensor that the backend takes as plain memory with a flat view of that memory.
/// Returns a warning if that reaches other elements than the tensor's own.
std::optional<Warning> view_as_backend_does(Rules rules, const CallSummary& summary, Call& call);

}  // namespace lockstep::test::internal
