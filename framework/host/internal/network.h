// Real process groups: ranks meet at a TCPStore and talk through Gloo.
#pragma once

#include <map>
#include <string>

#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

int free_port();

class Network {
 public:
  ProcessGroupPtr connect(const ProcessGroupOptions& options, const Machine& machine);
  ProcessGroupPtr subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options,
                           const Machine& machine);

 private:
  struct Meeting {
    c10::intrusive_ptr<c10d::Store> store;
    int groups = 0;
  };

  /// By address and port. A store is kept, so that a later group need not race to rebind its port.
  std::map<std::pair<std::string, int>, Meeting> meetings_;
  /// How often each subgroup has been made, by its parent's name and its ranks.
  std::map<std::string, int> subgroups_;
  bool loopback_only_ = false;
};

}  // namespace lockstep::internal
