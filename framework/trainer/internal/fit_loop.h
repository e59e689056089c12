// Fitting, from configure_optimizers to on_train_end.
#pragma once

#include "lockstep/framework/trainer/internal/call.h"
#include "lockstep/framework/trainer/trainer.h"

namespace lockstep::internal {

void fit(Call& job, const FitOptions& inputs, CallSite site);

}  // namespace lockstep::internal
