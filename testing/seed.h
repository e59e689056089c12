// The seed of runs that do not state one.
#pragma once

#include <cstdint>

namespace lockstep::test {

/// LOCKSTEP_SEED, or else 0. Throws MisconfigurationError if that is not a number.
uint64_t default_seed();

}  // namespace lockstep::test
