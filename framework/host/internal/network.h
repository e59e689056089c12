// Real process groups: ranks meet at a TCPStore and talk through Gloo or NCCL.
#pragma once

#include <map>
#include <memory>
#include <string>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/gloo.h"

namespace lockstep::internal {

class TimeoutReporter;

int free_port();

/// A store on a port that it finds for itself, so that no other program can take it first.
c10::intrusive_ptr<c10d::TCPStore> serve_on_loopback(std::chrono::milliseconds timeout);

/// `name` is "gloo" or "nccl". Gloo blocks until every rank has called it.
c10::intrusive_ptr<c10d::Backend> make_backend(const std::string& name,
                                               const BackendOptions& options);

class Network {
 public:
  /// `spawned_calls` is how many of those the program has behind it.
  ProcessGroupPtr connect(const ProcessGroupOptions& options, int64_t spawned_calls,
                          const Machine& machine);
  ProcessGroupPtr subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options,
                           const Machine& machine);

  void note_step(int64_t step);
  /// If a collective has timed out, prints where each rank had got to.
  void explain_failure();

 private:
  ProcessGroupPtr make_group(const std::string& name, const std::string& backend,
                             const BackendOptions& options, bool is_subgroup);

  struct Meeting {
    c10::intrusive_ptr<c10d::Store> store;
    int groups = 0;
  };

  /// By address and port. A store is kept, so that a later group need not race to rebind its port.
  std::map<std::pair<std::string, int>, Meeting> meetings_;
  /// How often each subgroup has been made, by its parent's name and its ranks.
  std::map<std::string, int> subgroups_;
  bool loopback_only_ = false;
  std::shared_ptr<TimeoutReporter> reporter_;  ///< Of the newest whole group.
};

}  // namespace lockstep::internal
