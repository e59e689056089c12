// Findings about which process used which GPU. Every record given must have a rank.
#pragma once

#include <optional>

#include "lockstep/mocks/launchers/launch.h"
#include "lockstep/mocks/report/internal/process_record.h"

namespace lockstep::test::internal {

/// Ranks that created a context on a GPU other than their own.
std::optional<Finding> find_foreign_gpus(const Records& records);

/// GPUs that a scheduler reserved and no rank used. `advice`, if any, replaces the general one.
std::optional<Finding> find_idle_gpus(const Records& records, const Cluster& cluster,
                                      const Launch& launch, std::string advice);

}  // namespace lockstep::test::internal
