// Data-parallel ranks that draw the same random numbers, so that their samples share one dropout
// mask or one noise.
#pragma once

#include <map>

#include "lockstep/mocks/internal/checks/replica_check.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal {

class DrawCheck {
 public:
  void add(int rank, const StepObservation& observation);
  std::optional<Finding> finding(const ReplicaCheck& replicas) const;

 private:
  /// The ranks, by the step and what they drew from. Only a few steps are watched.
  std::map<std::pair<int64_t, uint64_t>, std::vector<int>> drawers_;
};

}  // namespace lockstep::test::internal
