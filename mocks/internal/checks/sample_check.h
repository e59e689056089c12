// Training samples that are duplicated or dropped across ranks, or come in the same order twice.
#pragma once

#include <map>

#include "lockstep/mocks/internal/checks/replica_check.h"
#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::internal {

class SampleCheck {
 public:
  void add(int rank, const PassObservation& pass, const ReplicaCheck& replicas);
  /// The first of each kind.
  std::vector<Finding> findings() const;

 private:
  /// By shard: its rank and its pass.
  using Epoch = std::map<int, std::pair<int, PassObservation>>;

  /// Epochs in a row that had one order.
  struct SameOrder {
    uint64_t digest = 0;
    int64_t first_epoch = 0;
    int64_t last_epoch = 0;
  };

  static void fold_model_parallel_ranks(Epoch& epoch, const ReplicaCheck& replicas);
  void check_stream(const Epoch& epoch);
  void check_coverage(const Epoch& epoch);
  void check_order(const Epoch& epoch);
  void report(const char* code, std::vector<int> ranks, std::string message);

  std::map<int64_t, Epoch> open_;  ///< Epochs that not all shards have ended.
  std::optional<SameOrder> order_;
  int64_t orders_seen_ = 0;
  std::map<std::string, Finding> findings_;
};

}  // namespace lockstep::test::internal
