// The checks that every host makes before it forms a process group.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

/// Throws MisconfigurationError unless `backend` is "gloo" or "nccl".
void check_backend(const std::string& backend);

/// Throws MisconfigurationError for options that no group can have. Returns the timeout in force.
std::chrono::milliseconds check_and_get_timeout(const ProcessGroupOptions& options);

/// The caller's rank in a subgroup, if it is a member. Throws for ranks that the parent lacks.
std::optional<int> rank_in_subgroup(const c10d::ProcessGroup& parent,
                                    const SubgroupOptions& options);

}  // namespace lockstep::internal
