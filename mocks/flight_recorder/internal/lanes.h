// Each rank's last calls, for the page.
#pragma once

#include <vector>

#include "lockstep/mocks/flight_recorder/internal/job.h"
#include "lockstep/mocks/report/internal/process_record.h"

namespace lockstep::test::internal::recorder {

/// `stops` has, by rank, the first call that is drawn as unfinished, or null.
Timeline draw_last_calls(const Job& job, const Records& records, const std::vector<Place>& stops);

}  // namespace lockstep::test::internal::recorder
