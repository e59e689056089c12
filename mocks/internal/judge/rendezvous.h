// Where processes meet: rank 0 listens on a port of its node, and the others look for it
// at an address. Addresses are only compared with the names of the cluster's nodes and pods.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/internal/judge/group.h"
#include "lockstep/mocks/launchers/launch.h"

namespace lockstep::test::internal {

class Rendezvous {
 public:
  struct Arrival {
    ProcessRecord* process;
    ProcessGroupOptions options;
    int64_t spawned_calls = 0;  ///< That its program has behind it.
    /// Whoever served the port before is done with it, so a meeting that is full is an earlier one.
    bool joins_latest = false;
  };
  struct Meeting {
    std::vector<Arrival> arrivals;
    std::shared_ptr<Group> group;  ///< Set once all have arrived.
  };

  Rendezvous(Judge& judge, const Cluster& cluster, const Launch& launch);

  /// The meeting that the process now waits in or has completed. Throws MisconfigurationError.
  std::shared_ptr<const Meeting> join(const Arrival& arrival);

  /// The node that an address names, or -1 for that of rank 0. Throws MisconfigurationError.
  int resolve(const std::string& address, int own_node) const;

  /// A port that nothing on the node holds or has been promised.
  int free_port(int node);

  /// Why the processes that still wait cannot meet, or nothing if there are none.
  std::optional<std::string> diagnose() const;

 private:
  /// The node, the port, and how many groups each process has made there before.
  using Place = std::tuple<int, int, int>;

  void open_if_complete(Meeting& meeting, int node);
  static std::string advise(const Place& place, const Meeting& meeting);
  std::string describe(const Place& place, const Meeting& meeting) const;

  Judge& judge_;
  const Cluster& cluster_;
  std::unordered_map<std::string, int> nodes_by_name_;
  std::map<Place, std::shared_ptr<Meeting>> meetings_;
  std::map<std::tuple<const ProcessRecord*, int, int>, int> groups_joined_;
  std::set<std::pair<int, int>> ports_opened_;  ///< Node and port.
  std::map<int, int> ports_promised_;           ///< By node.
};

}  // namespace lockstep::test::internal
