// Plays the ranks' tapes against each other on a clock. A stream runs its work in turn, and a
// collective starts when its last rank comes, so overlap and bubbles follow from the order alone.
#pragma once

#include <map>

#include "lockstep/scenarios/internal/estimate/drawing.h"
#include "lockstep/scenarios/internal/gpu_table.h"

namespace lockstep::test::internal {

/// One step of the ranks that were run.
struct TapedStep {
  std::vector<const Tape*> tapes;
  /// How often the last but one microbatch of each batch, and the last but one batch, come again.
  int64_t more_microbatches = 0;
  int64_t more_batches = 0;
};

struct Playback {
  double seconds = 0;
  // On average over the ranks.
  double model_flops = 0;
  std::map<std::string, double> seconds_by_cause;  ///< On a rank's own stream.
};

/// `drawing` must have a lane for each rank that is to be drawn. Throws Error for a step that is
/// too long to play, or in which the ranks wait for each other for ever.
Playback play(const TapedStep& step, const GpuModel& gpu, StepDrawing* drawing = nullptr);

}  // namespace lockstep::test::internal
