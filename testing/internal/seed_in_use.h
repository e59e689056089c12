// Which seed a failing test should name.
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep::test::internal {

struct SeedInUse {
  uint64_t seed = 0;
  uint64_t variable = 0;  ///< The LOCKSTEP_SEED under which the test comes to this seed again.
};

/// Of the latest run, for the line that a failing test prints.
inline std::optional<SeedInUse> seed_in_use;

}  // namespace lockstep::test::internal
