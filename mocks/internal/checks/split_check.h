// A split into training and validation data that differs between ranks, so that the shared model
// trains on what it is validated with.
#pragma once

#include <set>
#include <unordered_map>

#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal {

class SplitCheck {
 public:
  void add(int rank, const PassObservation& pass);
  std::optional<Finding> finding() const;

 private:
  /// The ranks that have read a sample, by its digest.
  using Readers = std::unordered_multimap<uint64_t, int>;

  Readers trained_;
  Readers validated_;
  std::set<uint64_t> validation_sets_;
  std::optional<int64_t> first_step_;
};

}  // namespace lockstep::test::internal
