// Words the verdict on a job that failed or can no longer move, from the records of its processes.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/mocks/report/internal/process_record.h"

namespace lockstep::test::internal {

/// A collective at which every rank arrived, with calls that disagree.
struct Mismatch {
  std::string difference;  ///< Such as "shape".
  std::string advice;      ///< Where making that the same on every rank is not the cure.
  std::vector<std::pair<const ProcessRecord*, CallSummary>> calls;
};

/// Calls that wait for one another in a circle, each link on one rank.
struct StartedBefore {
  const ProcessRecord* process;
  CallSummary earlier;
  CallSummary later;
};
using Crossing = std::vector<StartedBefore>;

/// `first` is the process whose failure came before any other.
Failure diagnose_failure(const Records& records, const ProcessRecord& first);

Failure diagnose_mismatch(const Records& records, const Mismatch& mismatch);

Failure diagnose_crossing(const Crossing& crossing);

/// The call that is known to hold up all the others.
struct Holdup {
  CallSummary call;
  bool all_joined = false;
};

/// Some process waits in a collective. `timed_out` tells a timeout from a wait that nothing can
/// end.
Failure diagnose_deadlock(const Records& records, bool timed_out,
                          const std::optional<Holdup>& holdup = {});

/// `call` needs the ranks `silent`, of which nothing is known.
Failure diagnose_silence(const Records& records, const CallSummary& call,
                         const std::vector<int>& silent);

}  // namespace lockstep::test::internal
