#include "lockstep/mocks/internal/judge/judge.h"

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void Judge::blame(const ProcessRecord& failed) {
  if (first_failure_ == nullptr && !has_conflict()) first_failure_ = &failed;
}

void Judge::blame(Mismatch mismatch) {
  if (first_failure_ == nullptr && !has_conflict()) mismatch_ = std::move(mismatch);
}

void Judge::blame(Crossing crossing) {
  if (first_failure_ == nullptr && !has_conflict()) crossing_ = std::move(crossing);
}

Failure Judge::verdict(const Records& ranks, bool timed_out) const {
  // All the replicas completed that step, so whatever else went wrong came later.
  if (const auto divergence = checks.divergence()) return {Outcome::kDiverged, "diverged: " + *divergence};
  if (first_failure_ != nullptr) return diagnose_failure(ranks, *first_failure_);
  if (mismatch_) return diagnose_mismatch(ranks, *mismatch_);
  if (crossing_) return diagnose_crossing(*crossing_);
  if (const auto problem = rendezvous.diagnose()) {
    return {Outcome::kMisconfigured, "misconfigured: " + *problem};
  }
  if (!std::ranges::all_of(ranks, &ProcessRecord::finished))
    return diagnose_deadlock(ranks, timed_out);
  return {Outcome::kCompleted,
          fmt::format("completed: {} ended normally", counted(std::ssize(ranks), "process"))};
}

}  // namespace lockstep::test::internal
