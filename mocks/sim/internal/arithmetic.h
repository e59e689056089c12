// Moves and reduces the values of a collective. Reductions run in rank order.
#pragma once

#include <span>

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

/// `calls` holds each rank's call, and they agree. Touches no GPU.
void perform(std::span<const Call* const> calls);

/// Copies a send's tensor into a recv's.
void transfer(const Call& send, const Call& recv);

}  // namespace lockstep::test::internal
