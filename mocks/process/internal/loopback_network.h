// The real host's way of connecting, for a rank of a made-up cluster. Whatever addresses and
// interfaces that has, its ranks meet on this machine's loopback.
#pragma once

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/framework/host/internal/network.h"

namespace lockstep::test::internal {

class LoopbackNetwork final : private ForwardingHost {
 public:
  explicit LoopbackNetwork(Host& real_host) : ForwardingHost(real_host) {}

  /// For rank 0. Returns the port.
  int listen();
  /// `options` has the job's own timeout, the real backend, and that port.
  ProcessGroupPtr connect(ProcessGroupOptions options);
  ProcessGroupPtr subgroup(const ProcessGroupPtr& parent, const SubgroupOptions& options) {
    return network_.subgroup(parent, options, *this);
  }

 private:
  std::optional<std::string> env(const std::string& name) const override;

  lockstep::internal::Network network_;
};

}  // namespace lockstep::test::internal
