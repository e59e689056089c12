// Replicas that differ after an optimizer step.
#pragma once

#include <map>

#include "lockstep/mocks/internal/checks/observation.h"

namespace lockstep::test::internal {

class ReplicaCheck {
 public:
  void add(int rank, const StepObservation& observation);

  /// The diagnosis of the first step after which they did.
  const std::optional<std::string>& divergence() const { return divergence_; }

 private:
  struct Version {
    std::vector<int> ranks;
    uint64_t gradients = 0;
  };
  /// A step that not all replicas have taken yet.
  struct Round {
    std::map<std::vector<uint64_t>, Version> versions;
    int arrived = 0;
    bool reduced = true;
  };

  std::string describe(const Round& round, const StepObservation& last) const;

  std::map<std::pair<int, int64_t>, Round> rounds_;  ///< By group and step.
  std::map<int, std::vector<std::string>> names_;    ///< By group.
  std::optional<std::string> divergence_;
};

}  // namespace lockstep::test::internal
