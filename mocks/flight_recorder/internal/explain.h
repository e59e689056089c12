// The report on a real job, from its Flight Recorder dumps. docs/my-job-hung.md has the rules.
//
//   std::cout << explain(read_dumps({"dumps"})).message;
#pragma once

#include <span>

#include "lockstep/mocks/flight_recorder/internal/dump.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal::recorder {

/// Throws Error if no dump holds a call.
Report explain(std::span<const Dump> dumps, bool with_timeline = false);

}  // namespace lockstep::test::internal::recorder
