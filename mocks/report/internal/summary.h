// Fills in a report's facts, ranks and findings from the records of the job's processes.
#pragma once

#include "lockstep/mocks/launchers/launch.h"
#include "lockstep/mocks/report/internal/process_record.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal {

/// Leaves the outcome and the message alone.
void summarize(Records records, const Cluster& cluster, const Launch& launch, Report& report);

}  // namespace lockstep::test::internal
