// Runs a scenario without values, and as little of it as shows what all of it would do.
#pragma once

#include "lockstep/framework/strategies/strategy_options.h"
#include "lockstep/mocks/internal/dry/dry_job.h"
#include "lockstep/scenarios/internal/document.h"

namespace lockstep::test::internal {

enum class Coverage {
  kShort,  ///< One rank of each pipeline stage, and enough microbatches to fill the pipeline.
  kFull,
  kFullIfSmall,
};

struct RecordedStep {
  std::vector<DryRank> ranks;  ///< Each stands for an equal number.
  /// How many microbatches of each batch, and how many batches of the step, have been left out.
  /// They are like the last but one.
  int64_t more_microbatches = 0;
  int64_t more_batches = 0;

  StrategyOptions strategy;  ///< With the name and the sizes that were resolved.
  int world_size = 1;
  int gpus = 1;
  bool fused = false;
  int64_t batch_size = 0;
  double tokens = 0;  ///< In a step.
};

/// Throws Error.
RecordedStep record(const Document& document, Coverage coverage);

}  // namespace lockstep::test::internal
