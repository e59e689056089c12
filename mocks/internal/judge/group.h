// A process group as the judge sees it: pairs its members' calls by order, and says which agree.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "lockstep/mocks/internal/judge/request.h"
#include "lockstep/mocks/report/internal/process_record.h"

namespace lockstep::test::internal {

class Judge;

/// Calls that have met and agree.
struct Match {
  Requests requests;         ///< By rank, or else a send and its recv.
  std::exception_ptr error;  ///< If the backend refuses them, what it throws on each rank.
};

class Group {
 public:
  Group(Judge& judge, int id, Rules rules, std::vector<ProcessRecord*> members);

  int id() const { return id_; }
  int size() const { return static_cast<int>(members_.size()); }
  Rules rules() const { return rules_; }
  const std::vector<ProcessRecord*>& members() const { return members_; }

  /// Gives the request its sequence number, and returns whatever it was the last to join.
  std::optional<Match> post(const std::shared_ptr<Request>& request);

  /// For a call that is the first on its communicator. Returns all such calls once it is the last.
  Requests connect(const std::shared_ptr<Request>& request);
  /// A process that the call needs and that has died, or null.
  const ProcessRecord* dead_partner(const Request& request);

  /// For the member that has `rank` in the subgroup. Each one's nth such call gives the same group.
  std::shared_ptr<Group> subgroup(const std::vector<int>& ranks, int rank, Rules rules);

 private:
  struct Collective {
    Requests requests;  ///< By rank.
    int arrived = 0;
  };
  struct Subgroups {
    std::vector<std::shared_ptr<Group>> made;
    std::map<int, size_t> taken;  ///< By rank.
  };

  std::optional<Match> post_collective(const std::shared_ptr<Request>& request);
  std::optional<Match> post_transfer(const std::shared_ptr<Request>& request);
  /// Whether the calls can meet and agree. If not, they stay pending for ever.
  bool can_pair(const Requests& requests);
  std::exception_ptr find_shared_gpu(const Requests& requests) const;
  void note_passes(const Requests& requests);
  void warn_once(const Warning& warning, const std::string& key);

  Judge& judge_;
  const int id_;
  const Rules rules_;
  const std::vector<ProcessRecord*> members_;
  std::vector<int64_t> posted_;  ///< By rank.
  std::map<int64_t, Collective> collectives_;
  /// Unmatched sends and recvs, by the receiving rank.
  std::map<int, std::deque<std::shared_ptr<Request>>> transfers_;
  /// The GPU of each rank when they were last found to be distinct.
  std::vector<int> distinct_gpus_;
  std::set<std::string> warned_of_;
  /// The two ranks that a communicator is between, or -1 twice for the whole group's.
  using Ends = std::pair<int, int>;
  std::map<std::pair<Ends, int>, int> connections_made_;  ///< By rank.
  std::map<std::pair<Ends, int>, Requests> connecting_;   ///< By how many were made before.
  const ProcessRecord* dead_member_ = nullptr;
  std::map<std::vector<int>, Subgroups> subgroups_;
};

}  // namespace lockstep::test::internal
