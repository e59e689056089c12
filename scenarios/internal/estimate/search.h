// Looks for the fastest layouts of a job that fit, for its global batch.
#pragma once

#include "lockstep/scenarios/estimate.h"
#include "lockstep/scenarios/internal/document.h"

namespace lockstep::test::internal {

/// `given` is the estimate of the document as it stands, and gets the `layouts`. If it fits, it
/// competes for a place among them.
void search_layouts(const Document& document, Estimate& given);

}  // namespace lockstep::test::internal
