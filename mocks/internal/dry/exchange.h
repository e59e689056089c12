// Carries the few values that the ranks of a dry run tell each other, such as shapes and votes.
//
// Only some ranks are run. Each of the others is taken to do just what the last one before it does.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "lockstep/mocks/internal/rank/call.h"
#include "lockstep/mocks/sim/internal/scheduler.h"

namespace lockstep::test::internal {

class Exchange {
 public:
  /// One collective, or one transfer.
  struct Round {
    Operation operation;
    int64_t elements = 0;
    std::map<int, at::Tensor> given;  ///< By rank in the group. Undefined where values are unknown.
    size_t expected = 0;
    std::vector<Task*> waiting;
  };
  using RoundPtr = std::shared_ptr<Round>;

  struct Group {
    int id = 0;
    std::vector<int> world_ranks;
    int nodes = 1;
    std::vector<int> run;  ///< The ranks in the group that are run, in ascending order.
    std::map<int, int64_t> calls_made;
    std::map<int64_t, RoundPtr> open;  ///< By the number of the call.
    /// By sender and receiver: what only one of the two has come to yet, and which one.
    std::map<std::pair<int, int>, std::pair<std::deque<RoundPtr>, int>> in_transit;
  };

  /// `ranks` are those that are run, in ascending order.
  Exchange(Scheduler& scheduler, std::vector<int> ranks, int ranks_per_node)
      : scheduler_(scheduler), ranks_(std::move(ranks)), ranks_per_node_(ranks_per_node) {}

  /// The same for all members that ask for the `number`th group of these ranks.
  Group& group(std::vector<int> world_ranks, int number);
  int node_of(int world_rank) const { return world_rank / ranks_per_node_; }
  /// A number that both have for their transfers.
  int pair_id(const Group& group, int one, int other);

  /// Does not wait. Throws Error if the ranks' calls differ, or a transfer's peer is not run.
  RoundPtr post(Group& group, int rank, const Call& call, const at::Tensor& values);
  /// Returns the values of the call's outputs, or none if they are unknown.
  std::vector<at::Tensor> finish(Round& round, const Group& group, const Call& call);

 private:
  Scheduler& scheduler_;
  std::vector<int> ranks_;
  int ranks_per_node_;
  std::map<std::pair<std::vector<int>, int>, Group> groups_;
  std::map<std::tuple<int, int, int>, int> pair_ids_;
  int next_id_ = 0;
};

}  // namespace lockstep::test::internal
