// What NCCL and Gloo each refuse, so that the simulated backends are as strict as the real ones.
#pragma once

#include <string_view>

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

/// Throws c10::Error for a call that the real backend would refuse on this rank alone.
void enforce(Rules rules, const Call& call);

/// "SUM", "MAX" and so on.
std::string_view to_string(const c10d::ReduceOp& reduce_operator);

}  // namespace lockstep::test::internal
