// Words what the order of a process's work shows to be wrong.
#pragma once

#include <span>
#include <vector>

#include "lockstep/framework/host/warning.h"
#include "lockstep/mocks/gpu/internal/races.h"

namespace lockstep::test::internal {

/// Adds `unordered_access` for each race, unless another warning says as much or more.
void warn_of_races(std::span<const gpu_internal::Race> races, std::vector<Warning>& warnings);

/// `pending_at_exit`. There must be at least one call.
Warning describe_pending(std::span<const gpu_internal::DeferredPtr> calls);

}  // namespace lockstep::test::internal
