// The seed that loaders shuffle by, unless they are given one.
#pragma once

#include <cstdint>

namespace lockstep::internal {

/// What seed_everything was last given, or 0.
uint64_t global_seed();

}  // namespace lockstep::internal
