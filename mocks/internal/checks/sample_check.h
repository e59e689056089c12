// Training samples that are duplicated or dropped across ranks, or come in the same order twice.
#pragma once

#include <map>

#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal {

class SampleCheck {
 public:
  void add(int rank, const PassObservation& pass);
  /// The first of each kind.
  std::vector<Finding> findings() const;

 private:
  /// By shard: its rank and its pass.
  using Epoch = std::map<int, std::pair<int, PassObservation>>;

  void check_stream(const Epoch& epoch);
  void check_coverage(const Epoch& epoch);
  void check_order(const Epoch& epoch);
  void report(const char* code, std::vector<int> ranks, std::string message);

  std::map<int64_t, Epoch> open_;  ///< Epochs that not all shards have ended.
  std::optional<std::pair<int64_t, uint64_t>> last_order_;  ///< An epoch, and its digest.
  std::map<std::string, Finding> findings_;
};

}  // namespace lockstep::test::internal
