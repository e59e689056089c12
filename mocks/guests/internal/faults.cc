#include "lockstep/mocks/guests/internal/faults.h"

#include <algorithm>

#include <fmt/format.h>

namespace lockstep::test::guests {

std::vector<Fault> Faults::take(int rank, int64_t step) {
  std::vector<Fault> due;
  for (size_t i = 0; i < faults_.size(); ++i) {
    const Fault& fault = faults_[i];
    Fate& fate = fates_[i];
    if (fault.step != step || (!fault.ranks.empty() && std::ranges::count(fault.ranks, rank) == 0))
      continue;
    if (fate.struck.empty()) fate.attempt = attempt_;
    if (fate.attempt == attempt_ && fate.struck.insert(rank).second) due.push_back(fault);
  }
  return due;
}

std::vector<Finding> Faults::missed() const {
  std::vector<Finding> findings;
  for (size_t i = 0; i < faults_.size(); ++i) {
    const Fault& fault = faults_[i];
    if (!fates_[i].struck.empty()) continue;
    findings.push_back(
        {"event_never_fired", fault.ranks,
         fmt::format("The event {} at {}, for step {}, never happened: none of its ranks began a "
                     "forward pass after so many optimizer steps.",
                     fault.name, fault.place, fault.step)});
  }
  return findings;
}

}  // namespace lockstep::test::guests
