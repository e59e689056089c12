// Looks for the fastest layouts of a job that fit, for its global batch.
#pragma once

#include "lockstep/scenarios/estimate.h"
#include "lockstep/scenarios/internal/document.h"

namespace lockstep::test::internal {

/// `given` is the estimate of the document as it stands. Fastest first.
std::vector<Estimate> search_layouts(const Document& document, const Estimate& given);

}  // namespace lockstep::test::internal
