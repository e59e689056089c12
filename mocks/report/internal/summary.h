// Fills in a report's facts, ranks and findings from the records of the job's processes.
#pragma once

#include "lockstep/mocks/launchers/launch.h"
#include "lockstep/mocks/report/internal/process_record.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal {

/// Leaves the outcome and the message alone.
void summarize(Records records, const Cluster& cluster, const Launch& launch, Report& report);

/// Carries over what is true of the whole job. The rest of a report is about its last attempt.
void continue_from(Report earlier, Report& report);

}  // namespace lockstep::test::internal
