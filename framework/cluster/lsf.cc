#include <cstdint>
#include <unordered_set>

#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

/// The compute hosts of a rank file, in order of first appearance. The file has a line for each
/// slot, after one for the launch node, which runs no task.
std::vector<std::string_view> compute_hosts(std::string_view rank_file) {
  std::vector<std::string_view> hosts;
  std::unordered_set<std::string_view> seen;
  const auto lines = internal::split(internal::trim(rank_file), '\n');
  for (size_t i = 1; i < lines.size(); ++i) {
    if (i > 1 && lines[i] == lines[i - 1]) continue;
    const auto host = internal::trim(lines[i]);
    if (!host.empty() && seen.insert(host).second) hosts.push_back(host);
  }
  return hosts;
}

std::optional<int> find_host(const std::vector<std::string_view>& hosts, std::string_view name) {
  for (const auto wanted : {name, name.substr(0, name.find('.'))}) {
    for (size_t i = 0; i < hosts.size(); ++i) {
      if (hosts[i] == wanted) return static_cast<int>(i);
    }
  }
  return std::nullopt;
}

}  // namespace

bool LsfEnvironment::detect(const Machine& machine) {
  return internal::all_set(machine, {"LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_SIZE",
                                     "JSM_NAMESPACE_LOCAL_RANK"});
}

ClusterFacts LsfEnvironment::read(const Machine& machine) const {
  const std::string path = machine.env("LSB_DJOB_RANKFILE").value_or("");
  std::string rank_file;
  try {
    rank_file = machine.read_file(path);
  } catch (const IoError& error) {
    throw MisconfigurationError(
        fmt::format("LSB_DJOB_RANKFILE=\"{}\" must name the job's hosts. {}", path, error.what()));
  }
  const auto hosts = compute_hosts(rank_file);
  const auto node_rank = find_host(hosts, machine.host_name());
  if (!node_rank) {
    throw MisconfigurationError(
        fmt::format("This host, {}, is not among the compute hosts in LSB_DJOB_RANKFILE=\"{}\".",
                    machine.host_name(), path));
  }
  ClusterFacts facts{
      .creates_processes_externally = true,
      .global_rank = internal::require_index(machine, "JSM_NAMESPACE_RANK", "jsrun"),
      .local_rank = internal::require_index(machine, "JSM_NAMESPACE_LOCAL_RANK", "jsrun"),
      .node_rank = *node_rank,
      .world_size = internal::require_count(machine, "JSM_NAMESPACE_SIZE", "jsrun"),
      .local_world_size = internal::read_count(machine, {"JSM_NAMESPACE_LOCAL_SIZE"}),
      .num_nodes = static_cast<int>(hosts.size()),
      .main_address = std::string(hosts.front()),
      .main_port = internal::read_main_port(machine),
  };
  if (!facts.main_port) {
    facts.main_port = 10000 + internal::require_index(machine, "LSB_JOBID", "jsrun") % 1000;
  }
  return facts;
}

std::string LsfEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("have jsrun start {} on each host", internal::counted(per_node, "task"));
}

}  // namespace lockstep
