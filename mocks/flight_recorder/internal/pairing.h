// Lines up the calls that met, and asks the judge whether they agree.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/mocks/flight_recorder/internal/waits.h"
#include "lockstep/mocks/report/internal/diagnosis.h"

namespace lockstep::test::internal::recorder {

struct Disagreement {
  Mismatch mismatch;
  std::vector<Place> calls;
};

struct Pairing {
  std::optional<Disagreement> first;
  std::vector<Finding> findings;
};

/// `records` are by rank. `root` is where the waiting ends, if any rank waits.
Pairing pair_calls(const Job& job, const Waits& waits, const std::optional<Root>& root,
                   const std::vector<ProcessRecord*>& records);

}  // namespace lockstep::test::internal::recorder
