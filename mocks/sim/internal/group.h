// A simulated process group: pairs its members' calls by order, and completes those that agree.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "lockstep/mocks/sim/internal/call.h"
#include "lockstep/mocks/sim/internal/process.h"
#include "lockstep/mocks/sim/internal/rules.h"

namespace lockstep::test::internal {

/// One member's call, from posting to completion.
struct Request : Pending {
  Call call;  ///< Without its tensors once it is done.
  int rank = 0;
  int physical_gpu = -1;
  int source = -1;  ///< Of a completed recv.
  std::exception_ptr error;
  /// Set for the call of a real process, which moves the data itself once this has been called.
  std::function<void(const Request&)> release;
};

class Group {
 public:
  Group(World& world, Rules rules, std::vector<Process*> members);

  int id() const { return id_; }
  int size() const { return static_cast<int>(members_.size()); }
  Rules rules() const { return rules_; }
  const Process& member(int rank) const { return *members_.at(rank); }

  /// Never blocks. Gives the request its sequence number, and completes whatever it was the last
  /// to join.
  void post(const std::shared_ptr<Request>& request);

  /// The subgroup that each of its members gets from its own `occurrence`th such call.
  std::shared_ptr<Group> subgroup(const std::vector<int>& ranks, Rules rules, int occurrence);

 private:
  using Requests = std::vector<std::shared_ptr<Request>>;
  struct Collective {
    Requests requests;  ///< By rank.
    int arrived = 0;
  };

  void post_transfer(const std::shared_ptr<Request>& request);
  /// Whether the calls can meet and agree. If not, they stay pending for ever.
  bool can_pair(const Requests& requests);
  std::exception_ptr find_shared_gpu(const Requests& requests) const;
  void note_call_sites(const Requests& requests);
  void complete(const Requests& requests, const std::exception_ptr& error);

  World& world_;
  const int id_;
  const Rules rules_;
  const std::vector<Process*> members_;
  std::vector<int64_t> posted_;  ///< By rank.
  std::map<int64_t, Collective> collectives_;
  /// Unmatched sends and recvs, by the receiving rank.
  std::map<int, std::deque<std::shared_ptr<Request>>> transfers_;
  /// The GPU of each rank when they were last found to be distinct.
  std::vector<int> distinct_gpus_;
  std::set<std::string> noted_call_sites_;
  std::map<std::pair<std::vector<int>, int>, std::shared_ptr<Group>> subgroups_;
};

}  // namespace lockstep::test::internal
