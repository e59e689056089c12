// Only the last stage of a pipeline runs a training step to its end. This gives the others its
// loss, and what it has logged.
#pragma once

#include "lockstep/framework/module/internal/log_book.h"
#include "lockstep/framework/strategies/internal/batch_parts.h"
#include "lockstep/framework/strategies/internal/mesh/pipe.h"

namespace lockstep::internal {

struct StepResults {
  Loss loss;
  std::vector<LoggedCall> logged;
};

/// Every stage must call it. The values stay on the GPUs. `logs` may be null.
Loss share_step_results(StepResults results, const torch::nn::Module& module, LogBook* logs,
                        const Mesh& mesh, const Pipe& pipe);

}  // namespace lockstep::internal
