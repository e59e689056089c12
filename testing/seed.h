// The seed of runs that do not state one.
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep::test {

/// LOCKSTEP_SEED, or else 0. Throws MisconfigurationError if that is not a number.
uint64_t default_seed();

namespace internal {

struct SeedInUse {
  uint64_t seed = 0;
  uint64_t variable = 0;  ///< The LOCKSTEP_SEED under which the test comes to this seed again.
};

/// Of the latest run, for the line that a failing test prints.
inline std::optional<SeedInUse> seed_in_use;

}  // namespace internal
}  // namespace lockstep::test
