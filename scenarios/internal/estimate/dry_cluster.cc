#include "lockstep/scenarios/internal/estimate/dry_cluster.h"

#include <map>
#include <set>

#include <fmt/format.h>

#include "lockstep/job_files/internal/process.h"
#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/gpu_table.h"
#include "lockstep/scenarios/internal/options.h"

namespace lockstep::test::internal {
namespace {

void check_gpu_counts(const Document& document, const std::vector<int>& counts) {
  const int most = counts.empty() ? 0 : std::ranges::max(counts);
  if (most == 0)
    document.refuse("cluster.gpus_per_node", "an estimate needs cluster.gpus_per_node above 0.");
  if (std::ranges::min(counts) == most) return;
  document.refuse("cluster.gpus_per_node",
                  fmt::format("an estimate needs nodes that are alike, but one has {} GPUs and "
                              "another {}.",
                              most, std::ranges::min(counts)));
}

int processes_on_each_node(const Document& document, const Launch& launched) {
  std::map<int, int> counts;
  for (const ProcessSpec& process : launched.processes) ++counts[process.node];
  const int first = counts.begin()->second;
  for (const auto& [node, count] : counts) {
    if (count == first) continue;
    document.refuse("launcher",
                    fmt::format("an estimate needs nodes that are alike, but the launcher starts "
                                "{} processes on one and {} on another.",
                                std::max(first, count), std::min(first, count)));
  }
  return first;
}

int gpus_seen_on_first_node(const std::vector<ProcessSpec>& processes, const Cluster& nodes) {
  std::set<int> seen;
  for (const ProcessSpec& process : processes) {
    if (process.node != processes.front().node) continue;
    for (const int gpu : launchers::visible_gpus_of(process, nodes)) seen.insert(gpu);
  }
  return static_cast<int>(seen.size());
}

/// Those that the Trainer starts on a node, where it finds itself alone there.
int own_processes(const Plan& plan) {
  return static_cast<int>(plan.node_gpus.size() / std::max<size_t>(plan.own_gpus.size(), 1));
}

}  // namespace

std::pair<Plan, StrategyOptions> plan_on(const DryCluster& cluster, const TrainerOptions& options,
                                         const Variables& env) {
  PlanningHost host(cluster, 0);
  for (const auto& [name, value] : env) host.set_env(name, value);
  const ScopedHost scope(host);
  const Trainer trainer(options);
  return {trainer.plan(), trainer.strategy().options()};
}

DryCluster dry_cluster(const Document& document, const Json& setup, TrainerOptions options) {
  RunOptions run;
  apply_setup(setup, document, run);
  check_gpu_counts(document, run.gpus_per_node.counts);
  const Cluster nodes = make_cluster(run);
  const GpuModel gpu = gpu_of(setup["cluster"]);
  // The driver keeps about a hundredth of the memory for itself.
  constexpr int64_t kContextBytes = 512 << 20;
  DryCluster cluster{.nodes = static_cast<int>(nodes.nodes.size()),
                     .gpus_per_node = gpus_seen_on_first_node({{.env = nodes.env}}, nodes),
                     .gpu_memory_bytes = gpu.memory_bytes,
                     .workspace_bytes = gpu.workspace_bytes,
                     .options = {.fuses = section(document.root, "model").value("fused", false),
                                 .context_bytes = kContextBytes + gpu.memory_bytes / 100}};
  if (section(document.root, "cluster").contains("nodes") && options.num_nodes > cluster.nodes) {
    document.refuse("trainer.num_nodes", fmt::format("num_nodes is {}, but the cluster has {}.",
                                                     *options.num_nodes, cluster.nodes));
  }

  constexpr int kMostLaunched = 8192;  // Each process's environment would be made.
  const bool launches = setup["launcher"].value("kind", "local") != "local" &&
                        cluster.nodes * cluster.gpus_per_node <= kMostLaunched;
  const Launch launched = launches ? launch(run.launcher, nodes) : Launch();
  if (launched.processes.empty()) {
    options.num_nodes = cluster.nodes = options.num_nodes.value_or(cluster.nodes);
    const Plan plan = plan_on(cluster, options).first;
    if (plan.strategy.needs().process_group) cluster.ranks_per_node = own_processes(plan);
    return cluster;
  }

  int ranks = processes_on_each_node(document, launched);
  cluster.nodes = static_cast<int>(launched.processes.size()) / ranks;
  cluster.gpus_per_node = gpus_seen_on_first_node(launched.processes, nodes);
  // One process on a node may start others. A launcher that lists its ranks in a file leaves none.
  if (ranks == 1 && launched.files.empty()) {
    options.num_nodes = options.num_nodes.value_or(cluster.nodes);
    const Plan plan = plan_on(cluster, options, launched.processes.front().env).first;
    ranks = std::max(static_cast<int>(plan.launch.size()), 1);
  }
  cluster.ranks_per_node = ranks;
  return cluster;
}

}  // namespace lockstep::test::internal
