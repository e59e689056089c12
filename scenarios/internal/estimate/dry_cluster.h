// The nodes and ranks that a scenario's launcher, or its Trainer, would start.
#pragma once

#include <utility>

#include "lockstep/framework/trainer/trainer.h"
#include "lockstep/mocks/internal/dry/dry_host.h"
#include "lockstep/scenarios/internal/document.h"

namespace lockstep::test::internal {

/// Refuses a job whose nodes differ.
DryCluster dry_cluster(const Document& document, const Json& setup, TrainerOptions options);

/// What rank 0 makes of `options`, if it also has the variables `env`.
std::pair<Plan, StrategyOptions> plan_on(const DryCluster& cluster, const TrainerOptions& options,
                                         const Variables& env = {});

}  // namespace lockstep::test::internal
