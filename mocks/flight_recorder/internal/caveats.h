// The findings that say what a job's dumps leave open.
#pragma once

#include <vector>

#include "lockstep/mocks/flight_recorder/internal/job.h"
#include "lockstep/mocks/flight_recorder/internal/stale_dumps.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal::recorder {

/// `cause_named` is whether the verdict blames anything.
std::vector<Finding> find_caveats(const SortedDumps& dumps, const Job& job, bool cause_named);

}  // namespace lockstep::test::internal::recorder
