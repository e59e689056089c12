#include "lockstep/job_files/internal/slurm_job.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/slurm_batch.h"
#include "lockstep/job_files/internal/slurm_notation.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_time.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;

int divide_up(int a, int b) { return (a + b - 1) / b; }

int limited(int64_t count) {
  if (count > kMaxProcesses) {
    cannot_tell(0, "The job asks for {} tasks or GPUs, above the limit of {}.", count,
                kMaxProcesses);
  }
  return static_cast<int>(count);
}

/// The request, once sbatch has checked it and worked out what its options imply.
Resources settle(const Options& options, Remarks& remarks) {
  read_time_limit(options);
  Resources r(options);
  if (r.tasks_per_gpu && (r.gpus_per_task || r.tasks_per_node)) {
    refuse(options.line("ntasks-per-gpu"), "sbatch refuses --ntasks-per-gpu beside --{}. Keep one.",
           r.gpus_per_task ? "gpus-per-task" : "ntasks-per-node");
  }
  if (r.gpus_per_task && !r.tasks && !r.tasks_per_node && !r.gpus && !r.min_nodes) {
    throw Refusal(options.line("gpus-per-task"),
                  "sbatch refuses --gpus-per-task without a task count. Add --ntasks or --gpus.",
                  Certainty::kUnlessMoreNodes);
  }
  if (r.tasks && r.min_nodes > r.tasks) {
    remarks.warn("ignored_directive", options.line("nodes"),
                 fmt::format("sbatch lowers --nodes={0} to {1}, because --ntasks={1} leaves the "
                             "other nodes without a task. Raise --ntasks, or remove it.",
                             *r.min_nodes, *r.tasks));
    r.min_nodes = r.tasks;
  }
  if (r.gpus && r.min_nodes > r.gpus) {
    refuse(options.line("gpus"),
           "sbatch refuses --gpus={} on {}: it is the job's total, and each node needs one. Use "
           "--gpus-per-node.",
           *r.gpus, counted(*r.min_nodes, "node"));
  }
  if (!r.tasks && !r.tasks_per_node && r.gpus && r.gpus_per_task) {
    r.tasks = divide_up(*r.gpus, *r.gpus_per_task);
  }
  if (r.tasks_per_gpu && r.tasks && !r.asks_for_gpus())
    r.gpus = divide_up(*r.tasks, *r.tasks_per_gpu);
  if (r.max_nodes) {
    r.max_nodes =
        std::min({*r.max_nodes, r.tasks.value_or(kMaxProcesses), r.gpus.value_or(kMaxProcesses)});
    r.min_nodes = std::min(*r.min_nodes, *r.max_nodes);
  }
  return r;
}

class Allocator {
 public:
  Allocator(const Options& options, const Cluster& cluster, bool spreads, Remarks& remarks)
      : options_(options),
        cluster_(cluster),
        remarks_(remarks),
        r_(settle(options, remarks)),
        cpus_per_task_(options.count("cpus-per-task").value_or(1)),
        exclusive_(options.find("exclusive") != nullptr),
        spreads_(spreads) {}

  const Resources& resources() const { return r_; }

  std::vector<AllocatedNode> allocate() {
    choose_nodes();
    if (r_.tasks_per_gpu) {
      place_gpus();
      for (auto& node : nodes_) node.tasks = limited(int64_t{node.gpus} * *r_.tasks_per_gpu);
    } else {
      place_tasks();
      place_gpus();
    }
    int64_t tasks = 0;
    for (auto& node : nodes_) {
      tasks += node.tasks;
      const int slots =
          std::min(r_.tasks_per_node.value_or(node.tasks), r_.tasks.value_or(kMaxProcesses));
      const int64_t cpus =
          std::max(int64_t{slots} * cpus_per_task_,
                   int64_t{node.gpus} * options_.count("cpus-per-gpu").value_or(0));
      node.cpus = static_cast<int>(std::min<int64_t>(cpus, kMaxProcesses));
      if (exclusive_) {
        node.cpus = hardware(node).cpus.value_or(std::max(node.cpus, kWholeNodeCpus));
        node.gpus = hardware(node).gpus;
      }
    }
    limited(tasks);
    return nodes_;
  }

 private:
  static constexpr int kWholeNodeCpus = 128;

  const Node& hardware(const AllocatedNode& node) const { return cluster_.nodes[node.node]; }

  int task_capacity(const Node& node) const {
    int tasks = r_.tasks_per_node.value_or(kMaxProcesses);
    if (node.cpus) tasks = std::min(tasks, *node.cpus / cpus_per_task_);
    if (r_.gpus_per_task) tasks = std::min(tasks, gpu_capacity(node) / *r_.gpus_per_task);
    return tasks;
  }

  int gpu_capacity(const Node& node) const { return r_.gpus_per_node.value_or(node.gpus); }

  bool fits(const Node& node) const {
    const int tasks = r_.tasks ? 1 : r_.tasks_per_node.value_or(1);
    return node.gpus >= r_.gpus_per_node.value_or(r_.gpus ? 1 : 0) && task_capacity(node) >= tasks;
  }

  [[noreturn]] void refuse_configuration(const std::string& problem, const char* option) const {
    std::vector<std::string> asked;
    for (const char* name : {"nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "gres", "gpus",
                             "gpus-per-node", "gpus-per-task", "nodelist"}) {
      if (const Option* given = options_.find(name)) asked.push_back(given->written());
    }
    refuse(options_.line(option),
           "Slurm cannot run {}: the requested node configuration is not available. {}.",
           fmt::join(asked, " "), problem);
  }

  /// The nodes that the job may get, those that it asks for by name first.
  std::vector<int> candidates() const {
    std::set<std::string> missing(r_.hosts.begin(), r_.hosts.end());
    std::vector<int> named;
    std::vector<int> others;
    int most_gpus = 0;
    for (size_t i = 0; i < cluster_.nodes.size(); ++i) {
      const Node& node = cluster_.nodes[i];
      most_gpus = std::max(most_gpus, node.gpus);
      if (!fits(node) || r_.excluded.contains(node.name)) continue;
      (missing.erase(node.name) > 0 ? named : others).push_back(static_cast<int>(i));
    }
    if (named.empty() && others.empty()) {
      refuse_configuration(
          fmt::format("No node fits; the largest has {}", counted(most_gpus, "GPU")), "gres");
    }
    if (!missing.empty()) {
      refuse_configuration(fmt::format("No node that fits is named {}", *missing.begin()),
                           "nodelist");
    }
    named.insert(named.end(), others.begin(), others.end());
    return named;
  }

  void choose_nodes() {
    const std::vector<int> free = candidates();
    const int least = r_.min_nodes.value_or(std::max(static_cast<int>(r_.hosts.size()), 1));
    if (std::ssize(free) < least) {
      refuse_configuration(
          fmt::format("The cluster has only {} of that size, so the job never starts",
                      counted(std::ssize(free), "node")),
          "nodes");
    }
    int64_t tasks = 0;
    int64_t gpus = 0;
    const auto enough = [&] {
      return tasks >= r_.tasks.value_or(0) && gpus >= r_.gpus.value_or(0);
    };
    for (const int node : free) {
      if (r_.max_nodes ? std::ssize(nodes_) == *r_.max_nodes
                       : std::ssize(nodes_) >= least && enough()) {
        break;
      }
      nodes_.push_back({.node = node});
      tasks += task_capacity(cluster_.nodes[node]);
      gpus += gpu_capacity(cluster_.nodes[node]);
    }
    if (!enough()) {
      const bool lacks_tasks = tasks < r_.tasks.value_or(0);
      refuse_configuration(fmt::format("{} can hold only {}", counted(std::ssize(nodes_), "node"),
                                       lacks_tasks ? counted(tasks, "task") : counted(gpus, "GPU")),
                           lacks_tasks ? "ntasks" : "gpus");
    }
    std::ranges::sort(nodes_, {}, &AllocatedNode::node);
  }

  /// Gives each node one, and then the rest: in turn, or as many as fit to one node after another.
  template <typename Capacity>
  void share(int total, int AllocatedNode::* field, bool in_turn, Capacity capacity) {
    std::vector<AllocatedNode*> open;
    for (auto& node : nodes_) {
      node.*field = 1;
      open.push_back(&node);
    }
    total -= static_cast<int>(nodes_.size());
    while (total > 0 && !open.empty()) {
      std::erase_if(open,
                    [&](AllocatedNode* node) { return node->*field >= capacity(hardware(*node)); });
      for (AllocatedNode* node : open) {
        const int more = std::min(total, in_turn ? 1 : capacity(hardware(*node)) - node->*field);
        node->*field += more;
        total -= more;
      }
    }
  }

  void warn_of_open_placement(const char* total, const char* instead, int AllocatedNode::* field) {
    const Option* option = options_.find(total);
    if (option == nullptr) return;
    std::vector<int> counts;
    counts.reserve(nodes_.size());
    for (const auto& node : nodes_) counts.push_back(node.*field);
    remarks_.warn("placement_unspecified", option->line,
                  fmt::format("{} leaves it to the site how many each node gets; here it is {}. "
                              "Use --{} to decide.",
                              option->written(), fold_counts(counts), instead));
  }

  void place_tasks() {
    if (!r_.tasks) {
      for (auto& node : nodes_) node.tasks = r_.tasks_per_node.value_or(1);
      return;
    }
    const bool in_turn = spreads_ || exclusive_ || r_.tasks_per_node ||
                         options_.text("distribution").value_or("").starts_with("cyclic");
    share(*r_.tasks, &AllocatedNode::tasks, in_turn,
          [&](const Node& n) { return task_capacity(n); });
    const bool forced = r_.tasks_per_node || (r_.gpus_per_task && r_.gpus_per_node);
    if (!forced && nodes_.size() > 1 && *r_.tasks > std::ssize(nodes_)) {
      warn_of_open_placement("ntasks", "ntasks-per-node", &AllocatedNode::tasks);
    }
  }

  void place_gpus() {
    if (r_.gpus_per_node || r_.gpus_per_task) {
      for (auto& node : nodes_) {
        node.gpus = r_.gpus_per_node ? *r_.gpus_per_node : node.tasks * *r_.gpus_per_task;
      }
    } else if (r_.gpus) {
      share(*r_.gpus, &AllocatedNode::gpus, /*in_turn=*/spreads_,
            [](const Node& n) { return n.gpus; });
      if (nodes_.size() > 1 && *r_.gpus > std::ssize(nodes_)) {
        warn_of_open_placement("gpus", "gpus-per-node", &AllocatedNode::gpus);
      }
    } else if (r_.tasks_per_gpu) {
      refuse(options_.line("ntasks-per-gpu"),
             "--ntasks-per-gpu needs --gpus or --ntasks. Add one.");
    }
  }

  const Options& options_;
  const Cluster& cluster_;
  Remarks& remarks_;
  Resources r_;
  int cpus_per_task_;
  bool exclusive_;
  bool spreads_;
  std::vector<AllocatedNode> nodes_;
};

}  // namespace

SlurmJob submit(const Options& options, const Cluster& cluster, const SlurmSite& site,
                Remarks& remarks) {
  warn_of_foreign_options(options, "sbatch", remarks);
  check_conflicts(options, "sbatch", remarks);
  Allocator allocator(options, cluster, site.spreads, remarks);
  SlurmJob job{.options = options,
               .site = site,
               .nodes = allocator.allocate(),
               .asked_for_gpus = allocator.resources().asks_for_gpus()};
  job.batch = batch_process(job, allocator.resources(), cluster);
  return job;
}

std::vector<std::vector<int>> allocated_gpus(const SlurmJob& job, const Cluster& cluster) {
  std::vector<std::vector<int>> gpus(cluster.nodes.size());
  for (const auto& node : job.nodes) gpus[node.node] = consecutive(node.gpus);
  return gpus;
}

Cluster cluster_for(const Options& options, std::optional<int> gpus_per_node) {
  constexpr int kUsualGpus = 8;
  Remarks unheard;
  const Resources r = settle(options, unheard);
  const int per_task = r.gpus_per_task.value_or(0);
  const int total_gpus = r.gpus.value_or(limited(int64_t{per_task} * r.tasks.value_or(0)));

  int nodes = std::max(static_cast<int>(r.hosts.size()), 1);
  if (r.max_nodes) {
    nodes = *r.max_nodes;
  } else if (r.tasks && r.tasks_per_node) {
    nodes = std::max(nodes, divide_up(*r.tasks, *r.tasks_per_node));
  } else {
    const int per_node = r.gpus_per_node > 0
                             ? *r.gpus_per_node
                             : std::max({gpus_per_node.value_or(kUsualGpus), per_task, 1});
    nodes = std::max(nodes, divide_up(total_gpus, per_node));
  }
  const int tasks_per_node = r.tasks_per_node.value_or(divide_up(r.tasks.value_or(1), nodes));
  const int gpus = gpus_per_node.value_or(r.gpus_per_node.value_or(
      per_task > 0 ? limited(int64_t{per_task} * tasks_per_node) : divide_up(total_gpus, nodes)));
  limited(int64_t{nodes} * std::max(gpus, 1));

  Cluster cluster;
  std::set<std::string> taken = r.excluded;
  for (const std::string& host : r.hosts) {
    cluster.nodes.push_back({host, gpus});
    taken.insert(host);
  }
  for (int i = 0; std::ssize(cluster.nodes) < nodes; ++i) {
    std::string name = fmt::format("node{}", i);
    if (!taken.contains(name)) cluster.nodes.push_back({std::move(name), gpus});
  }
  return cluster;
}

void warn_of_unreachable_signal(const SlurmJob& job, Remarks& remarks) {
  const Option* signal = job.options.find("signal");
  if (signal == nullptr) return;
  const size_t colon = signal->text().find(':');
  if (colon != std::string::npos && signal->text().find('B') < colon) return;
  remarks.warn("signal_unreachable", signal->line,
               fmt::format("{} has no srun step to reach, so the program never gets the signal. "
                           "Put srun before the command.",
                           signal->written()));
}

std::vector<int> consecutive(int count, int first) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace lockstep::test::launchers
