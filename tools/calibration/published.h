// The measurements that others have published, in published.json, which names each one's source.
#pragma once

#include "lockstep/scenarios/internal/schema.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::calibration {

using test::internal::Json;

/// From the root of the repository.
inline constexpr const char* kPublishedFile = "tools/calibration/published.json";

/// The job that one of its `runs` describes.
test::Scenario scenario_of(const Json& run);

/// The value below which that share of them lie.
double percentile(std::vector<double> values, double share);

}  // namespace lockstep::calibration
