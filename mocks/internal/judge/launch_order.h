// NCCL's kernels can keep one another off a GPU, so the calls of all communicators must fit one
// order that every rank keeps. This finds calls that fit none, however the schedule went.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <unordered_map>

#include "lockstep/mocks/internal/judge/request.h"
#include "lockstep/mocks/report/internal/diagnosis.h"

namespace lockstep::test::internal {

class LaunchOrder {
 public:
  void note_start(const ProcessRecord& process, const std::shared_ptr<Request>& request);
  /// For calls that have met. `members` is the group's. Returns the circle that they close, if any.
  std::optional<Crossing> note_match(const Requests& requests,
                                     std::span<ProcessRecord* const> members);

 private:
  struct Queue;
  /// Calls that have met, each as its queue and its request.
  using Meeting = std::vector<std::pair<Queue*, std::shared_ptr<Request>>>;
  struct Entry {
    int64_t launch = 0;
    std::shared_ptr<const Meeting> meeting;
  };
  /// What one process has started on one GPU, and could not have run yet if all ran in turn.
  struct Queue {
    const ProcessRecord* process = nullptr;
    std::map<int64_t, Entry> entries;  ///< By id.
    int64_t last_met = -1;
  };

  static bool retire(std::shared_ptr<const Meeting> first);
  static std::optional<Crossing> find_circle(const Meeting& start);

  std::unordered_map<int, std::map<int, Queue>> queues_;  ///< By process and GPU.
};

}  // namespace lockstep::test::internal
