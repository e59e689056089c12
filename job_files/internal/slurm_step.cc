#include "lockstep/job_files/internal/slurm_step.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/slurm_notation.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/unknown.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;
using lockstep::internal::parse_integer;
using lockstep::internal::split;

std::string commas(const std::vector<int>& numbers) {
  return fmt::format("{}", fmt::join(numbers, ","));
}

Options with_inherited(const Srun& srun) {
  Options options;
  const auto inherit = [&](const char* option, const char* variable) {
    const auto found = srun.env.find(variable);
    if (found == srun.env.end() || with_unset_as_empty(found->second).empty()) return;
    options.add({option, {found->second}, srun.line});
  };
  if (srun.options.find("ntasks-per-node") == nullptr) inherit("ntasks", "SLURM_NTASKS");
  for (const auto& [option, variable] : kSlurmOptionVariables) inherit(option, variable);
  inherit("cpus-per-task", "SRUN_CPUS_PER_TASK");
  options.add(srun.options);
  options.drop_doubtful({"cpus-per-task", "exclude"});
  return options;
}

/// Which of a node's GPUs each of its tasks sees.
class Binding {
 public:
  Binding(const Options& options, const Resources& r) {
    if (const Option* given = options.find("gpu-bind")) {
      option_ = *given;
    } else if (const Option* tres = options.find("tres-bind");
               tres != nullptr && tres->text().starts_with("gres/gpu:")) {
      option_ = {"tres-bind", {tres->text().substr(9, tres->text().find('+') - 9)}, tres->line};
    } else if (r.gpus_per_task) {
      option_.values = {fmt::format("per_task:{}", *r.gpus_per_task)};
    } else if (r.tasks_per_gpu) {
      option_.values = {fmt::format("single:{}", *r.tasks_per_gpu)};
    }
    std::string_view text = option_.text();
    if (text.starts_with("verbose")) text.remove_prefix(std::min<size_t>(8, text.size()));
    const size_t colon = std::min(text.find(':'), text.size());
    kind_ = text.substr(0, colon);
    const std::string_view list = text.substr(std::min(colon + 1, text.size()));
    if (kind_.ends_with("_gpu")) kind_.resize(kind_.size() - 4);

    if (kind_ == "per_task" || kind_ == "single") {
      numbers_ = {option_.number(1, list)};
    } else if (kind_ == "map" || kind_ == "mask") {
      for (const auto item : split(list, ',')) read_entry(item);
    } else if (!kind_.empty() && kind_ != "none" && kind_ != "closest") {
      refuse(option_.line,
             "srun does not know {}. Use none, closest, per_task:N, single:N, "
             "map_gpu:LIST or mask_gpu:LIST.",
             option_.written());
    }
  }

  const std::string& text() const { return option_.text(); }
  bool hides_variable() const { return kind_ == "none"; }

  std::vector<int> gpus_of(int task, int gpus) const {
    if (numbers_.empty()) return consecutive(gpus);
    const int64_t entry = numbers_[task % numbers_.size()];
    if (kind_ == "single") return {static_cast<int>(task / entry % gpus)};
    std::vector<int> bound;
    if (kind_ == "map" && entry < gpus) bound = {static_cast<int>(entry)};
    for (int i = 0; kind_ == "per_task" && i < std::min<int64_t>(entry, gpus); ++i) {
      bound.push_back(static_cast<int>((task * entry + i) % gpus));
    }
    for (int gpu = 0; kind_ == "mask" && gpu < std::min(gpus, 63); ++gpu) {
      if (((entry >> gpu) & 1) != 0) bound.push_back(gpu);
    }
    if (bound.empty()) {
      refuse(option_.line, "{} binds task {} to none of the step's {}. Number them from 0.",
             option_.written(), task, counted(gpus, "GPU"));
    }
    return bound;
  }

 private:
  void read_entry(std::string_view item) {
    const size_t star = item.find('*');
    std::string_view value = item.substr(0, star);
    const bool hex = kind_ == "mask" || value.starts_with("0x");
    if (value.starts_with("0x")) value.remove_prefix(2);
    const auto number = parse_integer<int64_t>(value, hex ? 16 : 10);
    if (!number || *number < 0)
      refuse(option_.line, "{} is malformed at \"{}\".", option_.written(), item);
    const int repeats =
        star == std::string_view::npos ? 1 : option_.number(1, item.substr(star + 1));
    if (numbers_.size() < kMaxProcesses) numbers_.insert(numbers_.end(), repeats, *number);
  }

  Option option_{.name = "gpu-bind"};
  std::string kind_;
  std::vector<int64_t> numbers_;
};

class Step {
 public:
  Step(const SlurmJob& job, const Cluster& cluster, const Srun& srun)
      : job_(job), cluster_(cluster), srun_(srun), options_(with_inherited(srun)), r_(options_) {
    choose_nodes();
    count_tasks();
    count_gpus();
  }

  std::vector<ProcessSpec> start() const {
    const Binding binding(options_, r_);
    const Variables shared = shared_variables();
    const auto ids = number_tasks();
    std::vector<ProcessSpec> tasks(tasks_);
    for (size_t n = 0; n < nodes_.size(); ++n) {
      const AllocatedNode& node = nodes_[n];
      ProcessSpec task{.node = node.node, .env = shared};
      task.env["SLURMD_NODENAME"] = cluster_.nodes[node.node].name;
      task.env["SLURM_NODEID"] = std::to_string(n);
      task.env["SLURM_CPUS_ON_NODE"] = std::to_string(node.cpus);
      // With thousands of tasks on a node, a copy in each would make the launch quadratic.
      if (ids[n].size() <= 1024) task.env["SLURM_GTIDS"] = commas(ids[n]);
      for (int local = 0; local < node.tasks; ++local) {
        ProcessSpec& spec = tasks[ids[n][local]] = task;
        spec.env["SLURM_PROCID"] = std::to_string(ids[n][local]);
        spec.env["SLURM_LOCALID"] = std::to_string(local);
        give_gpus(binding, node, local, spec);
      }
    }
    return tasks;
  }

 private:
  void choose_nodes() {
    std::set<std::string> named(r_.hosts.begin(), r_.hosts.end());
    const Option* relative = options_.find("relative");
    std::vector<AllocatedNode> others;
    for (size_t i = relative != nullptr ? relative->number(0) : 0; i < job_.nodes.size(); ++i) {
      const AllocatedNode& node = job_.nodes[i];
      if (r_.excluded.contains(cluster_.nodes[node.node].name)) continue;
      (named.erase(cluster_.nodes[node.node].name) > 0 ? nodes_ : others).push_back(node);
    }
    if (!named.empty()) {
      cannot_tell(srun_.line,
                  "srun asks for {0}, which the job may not get. If it does, add --sbatch "
                  "\"--nodelist={0}\".",
                  *named.begin());
    }
    const int available = static_cast<int>(nodes_.size() + others.size());
    int wanted =
        r_.max_nodes.value_or(nodes_.empty() ? available : static_cast<int>(nodes_.size()));
    wanted = std::min(wanted, r_.tasks.value_or(wanted));
    if (std::min(wanted, r_.min_nodes.value_or(1)) > available || available == 0) {
      throw Refusal(srun_.line,
                    fmt::format("srun asks for {}, but the job has {}. Raise the job's --nodes.",
                                counted(wanted, "node"), available),
                    Certainty::kUnlessMoreNodes);
    }
    nodes_.insert(nodes_.end(), others.begin(), others.end());
    nodes_.resize(std::min(wanted, available));
    std::ranges::sort(nodes_, {}, &AllocatedNode::node);
  }

  void count_tasks() {
    const int64_t tasks = r_.tasks ? *r_.tasks : std::ssize(nodes_) * r_.tasks_per_node.value_or(1);
    if (tasks > kMaxProcesses) {
      cannot_tell(srun_.line, "srun asks for {} tasks, above the limit of {}.", tasks,
                  kMaxProcesses);
    }
    tasks_ = static_cast<int>(tasks);
    int allocated = 0;
    for (const auto& node : nodes_) allocated += node.tasks;
    if (allocated == tasks_ && srun_.options.find("ntasks-per-node") == nullptr) return;

    const int cpus_per_task = options_.count("cpus-per-task").value_or(1);
    // A whole node whose CPUs are not stated has as many as the step needs.
    const bool whole_node =
        job_.options.find("exclusive") != nullptr && !cluster_.nodes[nodes_.front().node].cpus;
    const bool overcommit = whole_node || options_.find("overcommit") != nullptr ||
                            job_.options.find("overcommit") != nullptr;
    std::vector<AllocatedNode*> open;
    for (auto& node : nodes_) {
      node.tasks = 0;
      open.push_back(&node);
    }
    for (int left = tasks_; left > 0;) {
      std::erase_if(open, [&](const AllocatedNode* node) {
        return !overcommit && node->tasks >= std::max(node->cpus / cpus_per_task, 1);
      });
      if (open.empty()) refuse_task_count(tasks_ - left, cpus_per_task);
      for (size_t i = 0; i < open.size() && left > 0; ++i, --left) ++open[i]->tasks;
    }
  }

  [[noreturn]] void refuse_task_count(int room, int cpus_per_task) const {
    const auto asked = [&](const char* name) { return job_.options.find(name) != nullptr; };
    const std::string problem = fmt::format(
        "srun asks for {}, but the job has processors for only {}", counted(tasks_, "task"), room);
    if (!asked("ntasks") && !asked("ntasks-per-node") && !asked("cpus-per-task")) {
      cannot_tell(
          srun_.line,
          "{}, unless the site gives more than is asked for. If it gives whole nodes, add {}.",
          problem, job_.asked_for_gpus ? "--sbatch --exclusive" : "--gpus-per-node N");
    }
    const bool inherited = cpus_per_task > 1 && srun_.options.find("cpus-per-task") == nullptr;
    throw Refusal(
        srun_.line,
        fmt::format("{}.{} Ask sbatch for as many, with --ntasks-per-node.", problem,
                    inherited ? fmt::format(" Each inherits the job's --cpus-per-task={}, in every "
                                            "Slurm but 22.05 and 23.02.",
                                            cpus_per_task)
                              : ""),
        Certainty::kUnlessMoreNodes);
  }

  void count_gpus() {
    Options given = srun_.options;
    given.drop_doubtful({"exclude"});
    const Resources own(given);
    if (own.asks_for_gpus() && !job_.asked_for_gpus && nodes_.front().gpus == 0) {
      cannot_tell(srun_.line,
                  "srun asks for GPUs, but the job asks for none. If the site gives whole nodes, "
                  "give a node's GPUs with --gpus-per-node N.");
    }
    int total_left = own.gpus.value_or(0) - static_cast<int>(nodes_.size());
    for (auto& node : nodes_) {
      int gpus = job_.asked_for_gpus ? node.gpus : 0;
      if (own.gpus) {
        gpus = 1 + std::clamp(total_left, 0, std::max(node.gpus - 1, 0));
        total_left -= gpus - 1;
      } else if (r_.gpus_per_task && !own.gpus_per_node) {
        gpus = static_cast<int>(
            std::min<int64_t>(int64_t{node.tasks} * *r_.gpus_per_task, kMaxProcesses));
      } else if (r_.gpus_per_node) {
        gpus = *r_.gpus_per_node;
      }
      if (gpus > node.gpus) {
        refuse(srun_.line,
               "srun asks for {} on a node where the job has {}. Give sbatch and srun the same "
               "count, through only one of --gres, --gpus-per-node and --gpus-per-task.",
               counted(gpus, "GPU"), node.gpus);
      }
      node.gpus = gpus;
    }
    if (own.gpus && total_left > 0) {
      refuse(srun_.line, "srun asks for --gpus={}, but the job has {}.", *own.gpus,
             *own.gpus - total_left);
    }
  }

  std::string distribution() const {
    return options_.text("distribution").value_or(tasks_ > std::ssize(nodes_) ? "block" : "cyclic");
  }

  /// For each node, the global ids of its tasks.
  std::vector<std::vector<int>> number_tasks() const {
    const std::string text = distribution();
    const std::string method = text.substr(0, text.find_first_of(":,"));
    int run = method == "cyclic" ? 1 : tasks_;
    if (method.starts_with("plane=")) {
      run = options_.find("distribution")->number(1, std::string_view(method).substr(6));
    } else if (method != "block" && method != "cyclic" && method != "*") {
      cannot_tell(srun_.line, "--distribution={} is not simulated. Use block, cyclic or plane=N.",
                  text);
    }
    std::vector<std::vector<int>> ids(nodes_.size());
    std::vector<int> open = consecutive(static_cast<int>(nodes_.size()));
    const auto full = [&](int n) { return std::ssize(ids[n]) == nodes_[n].tasks; };
    for (int next = 0; !open.empty(); std::erase_if(open, full)) {
      for (const int n : open) {
        for (int i = 0; i < run && !full(n); ++i) ids[n].push_back(next++);
      }
    }
    return ids;
  }

  Variables shared_variables() const {
    Variables env = srun_.env;
    apply_export(env);
    std::vector<std::string> hosts;
    std::vector<int> counts;
    for (const auto& node : nodes_) {
      hosts.push_back(cluster_.nodes[node.node].name);
      counts.push_back(node.tasks);
    }
    env["SLURM_STEP_ID"] = env["SLURM_STEPID"] = std::to_string(srun_.step_id);
    env["SLURM_STEP_NODELIST"] = compress_hosts(hosts);
    env["SLURM_STEP_NUM_NODES"] = env["SLURM_NNODES"] = std::to_string(hosts.size());
    env["SLURM_STEP_NUM_TASKS"] = env["SLURM_NTASKS"] = env["SLURM_NPROCS"] =
        std::to_string(tasks_);
    env["SLURM_STEP_TASKS_PER_NODE"] = env["SLURM_TASKS_PER_NODE"] = fold_counts(counts);
    env["SLURM_DISTRIBUTION"] = distribution();
    env["SLURM_LAUNCH_NODE_IPADDR"] = env["SLURM_SRUN_COMM_HOST"] =
        cluster_.nodes[job_.batch.node].name;
    if (r_.tasks_per_node) env["SLURM_NTASKS_PER_NODE"] = std::to_string(*r_.tasks_per_node);
    if (r_.tasks_per_gpu) env["SLURM_NTASKS_PER_TRES"] = std::to_string(*r_.tasks_per_gpu);
    if (job_.batch.env.contains("SLURM_JOB_GPUS")) env.erase("CUDA_VISIBLE_DEVICES");
    env.erase("SLURM_GPUS_ON_NODE");
    env.erase("SLURM_GTIDS");
    return env;
  }

  void apply_export(Variables& env) const {
    const Option* option = options_.find("export");
    if (option == nullptr) return;
    Variables named;
    bool all = false;
    for (const auto item : split(option->values.front(), ',')) {
      const size_t equals = item.find('=');
      const std::string name(item.substr(0, equals));
      all = all || lockstep::internal::lower_case(item) == "all";
      if (equals != std::string_view::npos) {
        named[name] = item.substr(equals + 1);
      } else if (env.contains(name)) {
        named[name] = env[name];
      }
    }
    if (!all)
      std::erase_if(env, [](const auto& entry) { return !entry.first.starts_with("SLURM"); });
    named.merge(env);
    env = std::move(named);
  }

  void give_gpus(const Binding& binding, const AllocatedNode& node, int local,
                 ProcessSpec& task) const {
    const std::vector<int> gpus =
        node.gpus > 0 ? binding.gpus_of(local, node.gpus) : std::vector<int>{};
    if (job_.site.constrain_devices) task.accessible_gpus = gpus;
    if (gpus.empty()) return;
    task.env["SLURM_GPUS_ON_NODE"] = std::to_string(node.gpus);
    if (!binding.text().empty() && node.tasks > 1)
      task.env["SLURMD_TRES_BIND"] = "gpu:" + binding.text();
    if (binding.hides_variable()) return;
    task.env["SLURM_STEP_GPUS"] = commas(gpus);
    task.env["CUDA_VISIBLE_DEVICES"] =
        commas(job_.site.constrain_devices ? consecutive(static_cast<int>(gpus.size())) : gpus);
  }

  const SlurmJob& job_;
  const Cluster& cluster_;
  const Srun& srun_;
  Options options_;
  Resources r_;
  std::vector<AllocatedNode> nodes_;
  int tasks_ = 0;
};

}  // namespace

std::vector<ProcessSpec> start_step(const SlurmJob& job, const Cluster& cluster, const Srun& srun) {
  if (srun.options.find("multi-prog") != nullptr || srun.options.find("het-group") != nullptr) {
    cannot_tell(srun.line, "srun's --multi-prog and --het-group are not simulated.");
  }
  return Step(job, cluster, srun).start();
}

}  // namespace lockstep::test::launchers
