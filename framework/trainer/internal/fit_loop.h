// Fitting, from configure_optimizers to on_train_end.
#pragma once

#include "lockstep/framework/trainer/internal/running_job.h"
#include "lockstep/framework/trainer/trainer.h"

namespace lockstep::internal {

void fit(RunningJob& job, const FitOptions& inputs, CallSite site);

}  // namespace lockstep::internal
