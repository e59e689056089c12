#include "lockstep/tools/check_trial.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"

namespace lockstep::tools {
namespace {

using internal::counted;
using test::ProcessSpec;

class Planner {
 public:
  Planner(const CheckArguments& arguments, const test::JobFile& job)
      : arguments_(arguments),
        job_(job),
        env_(job.launch.processes.front().env),
        trial_{.launch = job.launch,
               .devices = arguments.devices,
               .num_nodes = arguments.num_nodes,
               .undecided = job.undecided,
               .doubt = job.doubt} {
    for (const auto& gpus : job.launch.allocated_gpus)
      gpu_counts_.insert(static_cast<int>(gpus.size()));
    for (const ProcessSpec& process : job.launch.processes)
      per_node_ = std::max(per_node_, ++on_node_[process.node]);
    // One step says nothing about how the job would end.
    trial_.launch.time_limit.reset();
    trial_.on_cpu = most_gpus() == 0;
  }

  Trial plan() {
    if (trial_.on_cpu)
      note(
          "The job asks for no GPUs, so it is checked on the CPU. If the site gives them unasked, "
          "add --gpus-per-node N.");
    if (job_.starts_workers || arguments_.devices) {
      // The launcher decides, or the user has.
    } else if (arguments_.spawns) {
      start_own_workers();
    } else if (job_.program_kind != test::ProgramKind::kCompiled) {
      stand_in_for_any_program();
    } else {
      stand_in_for_trainer();
    }
    if (under_mpi() && !arguments_.devices && !env_.contains("MASTER_ADDR")) supply_main_address();
    if (gpu_counts_.size() > 1 && gpu_counts_.contains(0) && trial_.doubt.empty()) {
      trial_.doubt = "Only some nodes have GPUs, which a program on Gloo may not mind.";
    }
    note_arguments();
    return std::move(trial_);
  }

 private:
  int most_gpus() const { return *gpu_counts_.rbegin(); }
  bool under_mpi() const {
    return env_.contains("OMPI_COMM_WORLD_RANK") || env_.contains("PMI_RANK");
  }
  bool in_batch_script() const { return job_.launchers.empty() && !runs_in_pods(job_); }
  std::string located(const std::string& message) const {
    return fmt::format("{}:{}: {}", arguments_.file, job_.line, message);
  }
  void note(const std::string& message) {
    trial_.launch.warnings.push_back({"unknown_value", located(message)});
  }
  void leave_open(const std::string& message) {
    if (trial_.undecided.empty()) trial_.undecided = located(message);
  }

  int number(const char* variable) const {
    return env_.contains(variable) ? internal::parse_integer(env_.at(variable)).value_or(0) : 0;
  }

  void hide(std::initializer_list<std::string_view> prefixes) {
    for (ProcessSpec& process : trial_.launch.processes) {
      std::erase_if(process.env, [&](const auto& variable) {
        return std::ranges::any_of(
            prefixes, [&](std::string_view prefix) { return variable.first.starts_with(prefix); });
      });
    }
  }

  /// A program can find the first rank's host by itself, as through MPI.
  void supply_main_address() {
    const std::string& host = job_.cluster.nodes[job_.launch.processes.front().node].name;
    for (ProcessSpec& process : trial_.launch.processes) process.env.emplace("MASTER_ADDR", host);
  }

  /// Without a launcher's variables, the Trainer starts a node's ranks itself.
  void start_own_workers() {
    hide({"SLURM", "OMPI_", "PMI_", "JSM_", "KUBERNETES_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE",
          "GROUP_RANK"});
    int tasks = 0;
    for (ProcessSpec& process : trial_.launch.processes)
      process.env["NODE_RANK"] = std::to_string(tasks++);
    if (!trial_.num_nodes) trial_.num_nodes = tasks;
    if (tasks > 1) supply_main_address();
  }

  /// A binary may as well drive all its GPUs from one process, or share one among many.
  void stand_in_for_trainer() {
    if (gpu_counts_.size() == 1 && !trial_.on_cpu) trial_.devices = std::to_string(most_gpus());
    const std::string name = internal::lower_case(job_.program.substr(job_.program.rfind('/') + 1));
    if (name.find("train") != std::string::npos || arguments_.num_nodes || !trial_.doubt.empty())
      return;
    trial_.doubt = fmt::format("That holds only if {} is a Trainer. If it is, add --devices {}.",
                               job_.program, std::max(most_gpus(), 1));
  }

  void stand_in_for_any_program() {
    const int gpus = job_.gpus_per_process;
    // Sites that run PBS mostly hand out whole nodes.
    const bool whole_nodes =
        job_.lines.contains("--exclusive") || job_.kind == test::JobKind::kPbsScript;
    if (trial_.on_cpu && per_node_ == 1 && whole_nodes) {
      leave_open(
          "The job asks for no GPUs, but may get whole nodes. Give a node's GPUs with "
          "--gpus-per-node N.");
    }
    if (in_batch_script() && job_.tasks == 1) {
      run_from_script();
    } else if (per_node_ == 1 && gpus > 1) {
      if (!runs_in_pods(job_) && number("WORLD_SIZE") == int64_t{gpus} * job_.tasks) {
        note(fmt::format("WORLD_SIZE counts GPUs, so {} is taken to start a worker for each.",
                         job_.program));
        return start_own_workers();
      }
      leave_open(
          fmt::format("{0} runs once on a node with {1} GPUs. That works if it starts its own "
                      "workers: then add --spawns. "
                      "If it expects a process for each GPU, as a Trainer with devices={1} does, "
                      "it is broken: then add --devices {1}.",
                      job_.program, gpus));
    } else {
      run_as_tasks();
    }
  }

  void run_from_script() {
    const int gpus = job_.gpus_per_process;
    const int tasks = number("SLURM_NTASKS");
    if (job_.cluster.nodes.size() > 1) {
      leave_open(
          fmt::format("{} is started only on the first of {} nodes. That is right only if it "
                      "reaches the others itself. If it is a Trainer, add --devices {}.",
                      job_.program, job_.cluster.nodes.size(), std::max(gpus, 1)));
    } else if (gpus != 1 && job_.program_kind == test::ProgramKind::kOther) {
      leave_open(fmt::format(
          "What {} starts is not known. If it starts a worker for each GPU, add --spawns.",
          job_.program));
    } else if (gpus > 1 && tasks == gpus) {
      leave_open(
          fmt::format("The job has a task for each GPU, but {0} runs once, without srun. That "
                      "works if it starts its own workers: then add --spawns. "
                      "If it takes its ranks from Slurm, as a Trainer does, it is broken: then add "
                      "--devices {1}.",
                      job_.program, gpus));
    } else if (gpus > 1) {
      note(fmt::format("{} is taken to start a worker for each of its {} GPUs.", job_.program,
                       gpus));
    } else if (tasks > 1) {
      note(fmt::format("{} runs once, so the job's {} tasks are taken to only reserve cores.",
                       job_.program, tasks));
    }
    start_own_workers();
  }

  void run_as_tasks() {
    // Only a Trainer minds that --ntasks overrules --ntasks-per-node.
    hide({in_batch_script() ? "SLURM" : "SLURM_NTASKS_PER_NODE"});
    const bool joins = under_mpi() || env_.contains("MASTER_ADDR") || env_.contains("WORLD_SIZE") ||
                       job_.devices || job_.num_nodes;
    if (!joins && trial_.doubt.empty()) {
      trial_.doubt = fmt::format(
          "That holds only if the tasks of {} form one job on NCCL. If they do, add --devices {}.",
          job_.program, std::max(most_gpus(), 1));
    }
    const bool knows_ranks = under_mpi() || env_.contains("SLURM_STEP_ID") ||
                             env_.contains("JSM_NAMESPACE_RANK") || env_.contains("RANK");
    if (!knows_ranks && job_.tasks > 1) {
      leave_open(
          fmt::format("The {} runs of {} get no rank in their variables. Whether they form one job "
                      "is up to the program.",
                      job_.tasks, job_.program));
    }
  }

  /// Says where the program's arguments seem to ask for something else than was tried.
  void note_arguments() {
    const int gpus = most_gpus();
    if (!arguments_.devices && job_.devices && gpus > 0 && *job_.devices != std::to_string(gpus)) {
      note(
          fmt::format("{0} seems to be told to use devices {1}, but a node has {2}. To check that, "
                      "add --devices '{1}'.",
                      job_.program, *job_.devices, counted(gpus, "GPU")));
    }
    if (!arguments_.num_nodes && job_.num_nodes &&
        job_.num_nodes != std::ssize(job_.cluster.nodes)) {
      note(
          fmt::format("{0} seems to be told a node count of {1}, but the job's is {2}. To check "
                      "that, add --num-nodes {1}.",
                      job_.program, *job_.num_nodes, job_.cluster.nodes.size()));
    }
  }

  const CheckArguments& arguments_;
  const test::JobFile& job_;
  const Variables& env_;  ///< Of the first process.
  Trial trial_;
  std::set<int> gpu_counts_;
  std::map<int, int> on_node_;
  int per_node_ = 0;  ///< The most processes on one node.
};

}  // namespace

Trial plan_trial(const CheckArguments& arguments, const test::JobFile& job) {
  return Planner(arguments, job).plan();
}

bool runs_in_pods(const test::JobFile& job) {
  return job.kind == test::JobKind::kPyTorchJob || job.kind == test::JobKind::kTrainJob ||
         job.kind == test::JobKind::kJobSet;
}

}  // namespace lockstep::tools
