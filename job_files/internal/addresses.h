// Which node a host name in a job file means. A node's name stands in for its address too.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

inline bool is_loopback(std::string_view host) {
  return host == "localhost" || host.starts_with("127.") || host == "0.0.0.0";
}

/// A name may be followed by a domain, or by the suffix that a site gives to its fast interface, as
/// in node0-ib or node0i.
inline std::optional<int> find_node(const std::string& host, const Cluster& cluster,
                                    const Launch& launch) {
  const auto alias = launch.host_aliases.find(host.substr(0, host.find('.')));
  if (alias != launch.host_aliases.end()) return alias->second;
  std::optional<int> found;
  for (int i = 0; i < std::ssize(cluster.nodes); ++i) {
    const std::string& name = cluster.nodes[i].name;
    if (host == name) return i;
    if (host.starts_with(name) && host.find_first_of("0123456789", name.size()) > name.size()) {
      found = i;
    }
  }
  return found;
}

/// For a meeting point that is none of the job's nodes.
inline void leave_host_open(std::string_view host, int line, Remarks& remarks) {
  remarks.leave_open(line,
                     fmt::format("The ranks meet at {0}, and nothing here makes that the job's "
                                 "first node. Under Slurm, --sbatch \"--nodelist={0}\" does.",
                                 host));
}

}  // namespace lockstep::test::launchers
