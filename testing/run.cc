#include "lockstep/testing/run.h"

#include <algorithm>
#include <optional>

#include <fmt/format.h>

#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/internal/digest.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/mocks/internal/rank/capacity.h"
#include "lockstep/mocks/process/processes.h"
#include "lockstep/mocks/report/internal/summary.h"
#include "lockstep/mocks/sim/simulation.h"
#include "lockstep/testing/internal/refused.h"
#include "lockstep/testing/internal/restarts.h"
#include "lockstep/testing/internal/seed_in_use.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test {
namespace {

using lockstep::internal::Digest;
using lockstep::internal::require;

// One job runs at a time.
int restarts_so_far = 0;

std::vector<std::string> host_names(const Nodes& nodes) {
  std::vector<std::string> names;
  if (!nodes.host_list.empty()) names = expand_host_list(nodes.host_list);
  const int64_t count = nodes.host_list.empty() ? nodes.count : std::ssize(names);
  require(count >= 1 && count <= kMaxNodes, "nodes", count, fmt::format("from 1 to {}", kMaxNodes));
  while (std::ssize(names) < count) names.push_back(fmt::format("node{}", names.size()));
  return names;
}

}  // namespace

Cluster make_cluster(const RunOptions& options) {
  const std::vector<std::string> names = host_names(options.nodes);
  const std::vector<int>& counts = options.gpus_per_node.counts;
  if (counts.size() != 1 && counts.size() != names.size()) {
    throw MisconfigurationError(
        fmt::format("gpus_per_node has {} counts for {} nodes.", counts.size(), names.size()));
  }
  Cluster cluster{.gpu_memory_bytes = options.gpu_memory,
                  .env = options.env,
                  .ports_in_use = options.ports_in_use,
                  .interactive = options.interactive,
                  .gpu_allocator = options.gpu_allocator};
  for (size_t node = 0; node < names.size(); ++node) {
    const int gpus = counts[node % counts.size()];
    require(gpus >= 0 && gpus <= kMaxGpusPerNode, "gpus_per_node", gpus,
            fmt::format("from 0 to {}", kMaxGpusPerNode));
    cluster.nodes.push_back({names[node], gpus});
  }
  return cluster;
}

namespace {

Report attempt(const RunOptions& options, internal::Restarts& restarts,
               const std::function<void()>& program) {
  const int restart_count = restarts_so_far = restarts.count();
  Cluster cluster;
  Launch processes;
  try {
    cluster = make_cluster(options);
    processes = restarts.launch(options.launcher, cluster);
    internal::check_capacity(std::ssize(processes.processes));
  } catch (const MisconfigurationError& error) {
    return internal::refused(error);
  }
  // Restarted processes are new ones, whose unseeded generators start elsewhere.
  const uint64_t seed =
      restart_count == 0 ? options.seed : Digest().add(options.seed).add(restart_count).value();
  const SimulationOptions settings{.seed = seed,
                                   .watchdog = options.watchdog,
                                   .working_directory = options.working_directory,
                                   .checks = options.checks,
                                   .timeline = options.timeline,
                                   .elapsed = restarts.elapsed()};
  return options.mode == RunMode::kSim
             ? simulate(cluster, processes, program, settings)
             : run_processes(options.mode, cluster, processes, program, settings);
}

}  // namespace

int restart_count() { return restarts_so_far; }

Report run(RunOptions options, const std::function<void()>& program) {
  std::optional<ScratchFolder> scratch;
  if (options.working_directory.empty()) options.working_directory = scratch.emplace().path();
  internal::seed_in_use = {options.seed, default_seed()};
  internal::Restarts restarts;
  Report report;
  for (bool again = true; again;) {
    const bool is_first = restarts.count() == 0;
    if (const auto change = options.after_restart; change && !is_first) change(options);
    Report next = attempt(options, restarts, program);
    if (next.attempts.empty()) next.attempts.push_back({next.outcome, next.message});
    again = restarts.follow(next, options.restarts);
    if (!is_first) internal::continue_from(std::move(report), next);
    report = std::move(next);
  }
  report.seed = options.seed;
  if (options.mode != RunMode::kSim) report.trace_digest.clear();  // The machine made the schedule.
  return report;
}

}  // namespace lockstep::test
