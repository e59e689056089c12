// The metrics that a scenario's `model.metrics` names.
#pragma once

#include "lockstep/framework/metrics/composition.h"
#include "lockstep/scenarios/internal/document.h"
#include "lockstep/scenarios/registry.h"

namespace lockstep::test::internal {

/// They take the model's outputs and the targets. Throws ScenarioError for one that is named twice,
/// or that does not suit the model.
MetricCollection make_metrics(const Document& document, const DataShape& shape);

}  // namespace lockstep::test::internal
