#include "lockstep/framework/plan/internal/layout.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include <fmt/format.h>

#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {
namespace {

/// Where processes that cannot agree on a free port meet. It is Lightning's.
constexpr int kDefaultPort = 12910;

bool on_gpu(const Plan& plan) { return plan.accelerator == AcceleratorKind::kGpu; }

bool shares_out_gpus(const Plan& plan) { return plan.strategy.needs().several_gpus; }

std::vector<int> gpus_for(const DeviceSelection& devices, const Machine& machine) {
  return select_gpus(devices, machine.gpu_count(), machine.env("CUDA_VISIBLE_DEVICES"));
}

int product(int nodes, int per_node) {
  const int64_t total = int64_t{nodes} * per_node;
  if (total > std::numeric_limits<int>::max()) {
    throw MisconfigurationError(
        fmt::format("{} nodes x {} devices is more ranks than a job can have.", nodes, per_node));
  }
  return static_cast<int>(total);
}

void choose_meeting_point(const Situation& s, bool may_pick_port, Plan& plan) {
  Placement& placement = plan.placement;
  if (s.facts.main_address == "" && placement.world_size > 1) {
    throw MisconfigurationError(
        "MASTER_ADDR is set, but empty. Set it to the host of rank 0, or unset it.");
  }
  if (s.facts.main_address && !s.facts.main_address->empty()) {
    placement.main_address = *s.facts.main_address;
  }
  if (s.facts.main_port) {
    placement.main_port = *s.facts.main_port;
  } else {
    placement.main_port = may_pick_port ? s.machine.free_port() : kDefaultPort;
  }
}

[[noreturn]] void refuse_node_count(const Situation& s, const std::string& started_on) {
  throw MisconfigurationError(fmt::format(
      "num_nodes={}, but {} started the job on {}. Remove num_nodes, or {}.", *s.num_nodes,
      s.environment.name(), started_on, s.environment.how_to_get_nodes(*s.num_nodes)));
}

void check_node_count(const Situation& s) {
  if (!s.num_nodes) return;
  const ClusterFacts& facts = s.facts;
  if (facts.num_nodes) {
    if (s.num_nodes != facts.num_nodes) refuse_node_count(s, counted(*facts.num_nodes, "node"));
    return;
  }
  // Some launchers count only processes. Nodes may differ in size, unless devices says otherwise.
  const int here = facts.local_world_size.value_or(0);
  const int elsewhere = facts.world_size.value_or(0) - here;
  if (here <= 0 || elsewhere < 0) return;
  const bool even = elsewhere % here == 0;
  const int nodes = 1 + elsewhere / here;
  const bool possible = even && s.devices.count == here ? s.num_nodes == nodes
                                                        : (s.num_nodes == 1) == (elsewhere == 0) &&
                                                              s.num_nodes <= 1 + elsewhere;
  if (!possible) refuse_node_count(s, even ? counted(nodes, "node") : "nodes of unequal size");
}

void check_node_rank(const Situation& s, int nodes) {
  if (s.facts.node_rank < nodes) return;
  throw MisconfigurationError(
      fmt::format("This is node {} (NODE_RANK), but the job has {}. Set num_nodes to the number of "
                  "nodes, and number them from 0.",
                  s.facts.node_rank, counted(nodes, "node")));
}

[[noreturn]] void refuse_process_count(const Situation& s, int wanted_per_node) {
  const ClusterFacts& facts = s.facts;
  const int nodes = s.num_nodes.value_or(facts.num_nodes.value_or(1));
  const int64_t wanted = int64_t{nodes} * wanted_per_node;
  const bool slurm = s.environment.name() == "slurm";
  const auto started = [&](int count) {
    return fmt::format("{} {} started", counted(count, slurm ? "task" : "process"),
                       count == 1 ? "was" : "were");
  };
  const std::string problem =
      facts.world_size && facts.world_size != wanted
          ? fmt::format("{}, but {} x {} needs {}", started(*facts.world_size),
                        counted(nodes, "node"), counted(wanted_per_node, "device"), wanted)
          : fmt::format("{} on node {}, but it needs {}",
                        started(facts.local_world_size.value_or(facts.local_rank + 1)),
                        facts.node_rank, wanted_per_node);
  const bool nodes_in_doubt = s.num_nodes && !facts.num_nodes;
  const std::string fix = facts.shortfall.empty()
                              ? fmt::format("Change {}{}, or {}", s.devices.option,
                                            nodes_in_doubt ? " or num_nodes" : "",
                                            s.environment.how_to_get_processes(wanted_per_node))
                              : facts.shortfall;
  throw MisconfigurationError(fmt::format("{} ({}). {}.", problem, s.devices.setting(), fix));
}

/// A process for each device that the user asked for.
void check_process_count(const Situation& s, int per_node) {
  const ClusterFacts& facts = s.facts;
  const auto nodes = s.num_nodes ? s.num_nodes : facts.num_nodes;
  const bool total_fits =
      !facts.world_size ||
      (nodes ? facts.world_size == int64_t{*nodes} * per_node : *facts.world_size % per_node == 0);
  if (!total_fits || facts.local_world_size.value_or(per_node) != per_node ||
      facts.local_rank >= per_node) {
    refuse_process_count(s, per_node);
  }
}

/// Whether each process of the node was given its own GPUs, and numbers them from 0.
bool has_private_gpus(const Situation& s) {
  if (s.facts.local_world_size == 1) return false;
  if (s.facts.private_gpus) return *s.facts.private_gpus;
  if (s.facts.allocated_gpus && s.facts.allocated_gpus < s.facts.local_world_size) return false;
  return s.machine.gpu_count() == 1 && s.machine.env("CUDA_VISIBLE_DEVICES") &&
         !s.machine.env(kSelfLaunched);
}

void take_private_gpus(const Situation& s, Plan& plan) {
  const int visible = s.machine.gpu_count();
  const int driven = shares_out_gpus(plan) ? visible : 1;
  // The user may count the node's devices, or only those of this process.
  const auto count = s.devices.count;
  const bool counts_node = count && *count > driven;
  if (counts_node) check_process_count(s, (*count + driven - 1) / driven);
  plan.node_gpus = gpus_for(counts_node ? DeviceSelection{} : s.devices, s.machine);
  plan.node_gpus.resize(std::min<size_t>(driven, plan.node_gpus.size()));
  plan.own_gpus = plan.node_gpus;
}

void check_enough_gpus(const Situation& s, int gpus) {
  const int processes = s.facts.local_world_size.value_or(s.facts.local_rank + 1);
  if (processes <= gpus) return;
  const auto listed = s.machine.env("CUDA_VISIBLE_DEVICES");
  const bool hidden = listed && gpus == s.machine.gpu_count();
  throw MisconfigurationError(fmt::format(
      "Node {} runs {}, but has only {} for them, and two ranks cannot share one. Give the node "
      "{}, or {}.{}",
      s.facts.node_rank, counted(processes, "process"), counted(gpus, "GPU"),
      counted(processes, "GPU"), s.environment.how_to_get_processes(gpus),
      hidden ? fmt::format(" CUDA_VISIBLE_DEVICES={} hides any others.", *listed) : ""));
}

void take_one_gpu(const Situation& s, Plan& plan) {
  if (s.devices.count) check_process_count(s, *s.devices.count);
  const int visible = s.machine.gpu_count();
  if (visible > 0) {
    check_enough_gpus(s, std::max(s.facts.allocated_gpus.value_or(0), visible));
    check_enough_gpus(s, visible);
  }
  plan.node_gpus = gpus_for(s.devices, s.machine);
  plan.own_gpus = {plan.node_gpus[s.facts.local_rank]};

  const int gpus = static_cast<int>(plan.node_gpus.size());
  const int processes = s.facts.local_world_size.value_or(gpus);
  if (processes == gpus) return;
  if (!s.facts.shortfall.empty()) refuse_process_count(s, gpus);
  plan.node_gpus.resize(processes);
  if (s.facts.local_rank == 0) {
    plan.warnings.push_back(
        {"idle_gpus", fmt::format("A node with {} runs {}, which leaves {} idle. To use them, {}.",
                                  counted(gpus, "GPU"), counted(processes, "rank"),
                                  gpus - processes, s.environment.how_to_get_processes(gpus))});
  }
}

/// ddp2 expects one process on a node. If there are more, each drives an equal share.
void take_share_of_gpus(const Situation& s, Plan& plan) {
  plan.node_gpus = gpus_for(s.devices, s.machine);
  const int gpus = static_cast<int>(plan.node_gpus.size());
  const bool one_node = !s.facts.main_address && s.facts.node_rank == 0;
  const int processes =
      std::max(s.facts.local_world_size.value_or(one_node ? s.facts.world_size.value_or(1) : 1),
               s.facts.local_rank + 1);
  if (gpus % processes != 0) {
    throw MisconfigurationError(
        fmt::format("strategy={} cannot divide {} among the {} of a node. Use ddp, or {}.",
                    plan.strategy.name, counted(gpus, "GPU"), counted(processes, "process"),
                    s.environment.how_to_get_processes(1)));
  }
  const int share = gpus / processes;
  const auto first = plan.node_gpus.begin() + s.facts.local_rank * share;
  plan.own_gpus.assign(first, first + share);
}

/// For a launcher that gives a local rank, but leaves the rest to the options.
int assumed_processes_per_node(const Situation& s, const Plan& plan) {
  if (s.facts.local_world_size) return *s.facts.local_world_size;
  if (shares_out_gpus(plan)) return static_cast<int>(plan.node_gpus.size() / plan.own_gpus.size());
  if (s.devices.count) return *s.devices.count;
  if (s.facts.world_size && s.num_nodes) return std::max(*s.facts.world_size / *s.num_nodes, 1);
  return std::max(static_cast<int>(plan.node_gpus.size()), 1);
}

}  // namespace

void lay_out_one_process(const Situation& s, Plan& plan) {
  if (!on_gpu(plan)) return;
  plan.node_gpus = gpus_for(s.devices, s.machine);
  if (!plan.strategy.needs().several_gpus) plan.node_gpus.resize(1);
  plan.own_gpus = plan.node_gpus;
}

void lay_out_own_launch(const Situation& s, Plan& plan) {
  const int local_rank =
      std::max(s.facts.local_rank, read_index(s.machine, {"LOCAL_RANK"}).value_or(0));
  if (local_rank > 0) {
    throw MisconfigurationError(fmt::format(
        "A process of local rank {} tried to launch others, which only local rank 0 may do. The "
        "cluster environment \"{}\" says that it starts no processes: if it does, set its "
        "creates_processes_externally; if not, unset LOCAL_RANK.",
        local_rank, s.environment.name()));
  }
  check_node_count(s);
  const int nodes = s.num_nodes.value_or(s.facts.num_nodes.value_or(1));
  check_node_rank(s, nodes);

  int processes = s.devices.count.value_or(1);
  if (on_gpu(plan)) {
    plan.node_gpus = gpus_for(s.devices, s.machine);
    plan.own_gpus = shares_out_gpus(plan) ? plan.node_gpus : std::vector{plan.node_gpus.front()};
    processes = shares_out_gpus(plan) ? 1 : static_cast<int>(plan.node_gpus.size());
  }
  Placement& placement = plan.placement;
  placement.world_size = s.facts.world_size.value_or(product(nodes, processes));
  placement.node_rank = s.facts.node_rank;
  placement.rank = s.facts.global_rank.value_or(product(s.facts.node_rank, processes));
  choose_meeting_point(s, /*may_pick_port=*/placement.world_size == processes, plan);

  if (processes == 1) return;
  for (int i = 0; i < processes; ++i) {
    plan.launch.push_back({
        {kSelfLaunched, std::to_string(processes)},
        {"LOCAL_RANK", std::to_string(i)},
        {"NODE_RANK", std::to_string(placement.node_rank)},
        {"RANK", std::to_string(placement.rank + i)},
        {"WORLD_SIZE", std::to_string(placement.world_size)},
        {"MASTER_ADDR", placement.main_address},
        {"MASTER_PORT", std::to_string(placement.main_port)},
    });
  }
}

void lay_out_existing_launch(const Situation& s, Plan& plan) {
  const ClusterFacts& facts = s.facts;
  if (!facts.obstacle.empty()) throw MisconfigurationError(facts.obstacle);
  check_node_count(s);
  if (facts.local_rank < 0 ||
      facts.local_world_size.value_or(facts.local_rank + 1) <= facts.local_rank) {
    throw MisconfigurationError(fmt::format(
        "The {} environment gives local rank {} on a node with {}.", s.environment.name(),
        facts.local_rank, counted(facts.local_world_size.value_or(1), "process")));
  }
  if (!on_gpu(plan)) {
    if (s.devices.count) check_process_count(s, *s.devices.count);
  } else if (has_private_gpus(s)) {
    take_private_gpus(s, plan);
  } else if (shares_out_gpus(plan)) {
    take_share_of_gpus(s, plan);
  } else {
    take_one_gpu(s, plan);
  }

  const int per_node = assumed_processes_per_node(s, plan);
  const int nodes = s.num_nodes.value_or(facts.num_nodes.value_or(1));
  if (!facts.world_size) check_node_rank(s, nodes);
  Placement& placement = plan.placement;
  placement.local_rank = facts.local_rank;
  placement.node_rank = facts.node_rank;
  placement.world_size = facts.world_size ? *facts.world_size : product(nodes, per_node);
  placement.rank = facts.global_rank ? *facts.global_rank
                                     : product(facts.node_rank, per_node) + facts.local_rank;
  if (placement.rank < 0 || placement.rank >= placement.world_size) {
    throw MisconfigurationError(fmt::format(
        "The {} environment gives this process rank {}, but the world size is {}. Number the "
        "ranks from 0, and make the world size, or devices and num_nodes, cover them all.",
        s.environment.name(), placement.rank, placement.world_size));
  }
  choose_meeting_point(s, /*may_pick_port=*/placement.world_size == 1, plan);
}

}  // namespace lockstep::internal
