// Real process groups: ranks meet at a TCPStore and talk through Gloo or NCCL.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/gloo.h"

namespace lockstep::internal {

class BackendCloser;
class TimeoutReporter;

int free_port();
/// On a free port of 127.0.0.1.
c10::intrusive_ptr<c10d::TCPStore> serve_on_loopback(std::chrono::milliseconds timeout);

class Network {
 public:
  /// For a rank 0 that can tell the others where to meet: listens on a port of 127.0.0.1 that it
  /// finds for itself, so that no other program can take it before connect().
  int listen_on_loopback(std::chrono::milliseconds timeout);

  /// `spawned_calls` is how many of those the program has behind it.
  ProcessGroupPtr connect(const ProcessGroupOptions& options, int64_t spawned_calls,
                          const Machine& machine);
  ProcessGroupPtr subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options,
                           const Machine& machine);

  void note_step(int64_t step);
  /// This rank has failed, and leaves its dumps. If the GPU is stuck in a collective, this aborts
  /// the groups to free it. Otherwise they stay usable, for a program that handles the failure.
  void note_failure();
  /// Ends all groups, for a process that will exit without destroying them.
  void close(bool failed);

 private:
  ProcessGroupPtr make_group(const std::string& backend, BackendOptions options, bool is_subgroup,
                             const Machine& machine);
  /// Newest first.
  std::vector<std::shared_ptr<BackendCloser>> live_groups();

  struct Meeting {
    c10::intrusive_ptr<c10d::Store> store;
    int groups = 0;
  };

  /// By address and port. A store is kept, so that a later group need not race to rebind its port.
  std::map<std::pair<std::string, int>, Meeting> meetings_;
  /// How often each subgroup has been made, by its parent's name and its ranks.
  std::map<std::string, int> subgroups_;
  /// The ranks in the whole job of each group's members, by its name.
  std::map<std::string, std::vector<uint64_t>> members_;
  std::vector<std::weak_ptr<BackendCloser>> groups_;
  bool loopback_only_ = false;
  std::shared_ptr<TimeoutReporter> reporter_;  ///< Of the newest whole group.
};

}  // namespace lockstep::internal
