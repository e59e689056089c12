// Where a NaN or an infinity first arose, before a reduction gave it to everyone.
#pragma once

#include <map>

#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal {

class NonFiniteCheck {
 public:
  void add(int rank, const NonFiniteObservation& observation);
  std::optional<Finding> finding() const;

 private:
  struct Sighting {
    std::vector<int> ranks;
    std::string name;
  };
  std::map<std::pair<int64_t, NonFiniteObservation::Kind>, Sighting> sightings_;
};

}  // namespace lockstep::test::internal
