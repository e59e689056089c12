// The loops that run a module without gradients, over each sample exactly once.
#pragma once

#include "lockstep/framework/trainer/internal/running_job.h"

namespace lockstep::internal {

/// A sanity check, a validation or a test. Returns what it logged for its epoch.
LoggedValues evaluate(RunningJob& job, const DataLoaders& loaders, Phase phase);

std::vector<Batch> predict(RunningJob& job, const DataLoaders& loaders);

}  // namespace lockstep::internal
