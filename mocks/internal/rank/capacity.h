// How many simulated processes this machine can hold.
#pragma once

#include <cstdint>

namespace lockstep::test::internal {

/// Throws MisconfigurationError, with the limit and what sets it, if there cannot be so many.
void check_capacity(int64_t processes);

}  // namespace lockstep::test::internal
