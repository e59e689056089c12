// Turns a recording into an estimate.
#pragma once

#include "lockstep/scenarios/estimate.h"
#include "lockstep/scenarios/internal/estimate/playback.h"
#include "lockstep/scenarios/internal/estimate/recording.h"

namespace lockstep::test::internal {

TapedStep step_of(const RecordedStep& recording);

/// Sets the fields about memory, and `fits`.
void add_memory(const RecordedStep& recording, const GpuModel& gpu, Estimate& estimate);

Estimate summarize(const Document& document, const RecordedStep& recording, bool with_timeline);

/// As an object of the JSON report.
Json estimate_json(const Estimate& estimate);

}  // namespace lockstep::test::internal
