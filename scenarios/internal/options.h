// The cluster, launcher and trainer sections, as the options of a run and of its Trainer.
#pragma once

#include "lockstep/framework/trainer/trainer_options.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/testing/run.h"

namespace lockstep::test::internal {

/// Those three sections, with `after_restart` laid over them if the job has been restarted.
Json setup_of(const Document& document, bool restarted);

/// Sets the cluster and the launcher, and leaves the rest.
void apply_setup(const Json& setup, const Document& document, RunOptions& options);

/// Throws ScenarioError for a cluster that cannot exist, or a script or manifest that does not.
void check_setup(const Document& document);

/// Of `trainer.strategy`.
StrategyOptions strategy_of(const Json& from);

/// Throws MisconfigurationError for a bad value.
TrainerOptions trainer_options(const Json& setup);

}  // namespace lockstep::test::internal
