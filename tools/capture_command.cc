#include "lockstep/tools/capture_command.h"

#include <algorithm>
#include <iostream>
#include <numeric>

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include "lockstep/framework/cluster/cluster_environment.h"
#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/launch.h"
#include "lockstep/job_files/visible_devices.h"

namespace lockstep::tools {
namespace {

using internal::parse_integer;
using internal::split;

/// The only variables whose values reach the scenario. Whole names, since a prefix such as SLURM_
/// also covers tokens, accounts and paths.
constexpr std::string_view kTopology =
    "CROSS_RANK CROSS_SIZE LOCAL_SIZE MPI_LOCALNRANKS MPI_LOCALRANKID PMI_RANK PMI_SIZE "
    "CUDA_VISIBLE_DEVICES GROUP_RANK GROUP_WORLD_SIZE JSM_NAMESPACE_LOCAL_RANK "
    "JSM_NAMESPACE_LOCAL_SIZE JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE LOCAL_RANK LOCAL_WORLD_SIZE "
    "LSB_JOBID MASTER_ADDR MASTER_PORT NODE_RANK OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PET_NNODES RANK "
    "SLURMD_TRES_BIND SLURM_DISTRIBUTION SLURM_GPUS_ON_NODE SLURM_GPUS_PER_TASK SLURM_GPU_BIND "
    "SLURM_JOB_ID SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES SLURM_LOCALID SLURM_NNODES SLURM_NODEID "
    "SLURM_NODELIST SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_PROCID SLURM_STEP_ID "
    "SLURM_STEP_NODELIST SLURM_STEP_NUM_NODES SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE "
    "SLURM_TASKS_PER_NODE SLURM_TRES_BIND SLURM_TRES_PER_TASK WORLD_SIZE";

/// The variables in which a launcher's processes differ. Null where it has none.
struct RankVariables {
  const char* rank;
  const char* local_rank;
  const char* node_rank;
  const char* local_size;
};

RankVariables rank_variables(const std::string& launcher, const Machine& machine) {
  if (launcher == "slurm") return {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", nullptr};
  if (launcher == "torchrun") return {"RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE"};
  if (launcher == "kubeflow") return {"RANK", nullptr, nullptr, nullptr};
  if (launcher == "lsf") return {"JSM_NAMESPACE_RANK", nullptr, nullptr, nullptr};
  if (launcher == "deepspeed") return {"RANK", "LOCAL_RANK", "CROSS_RANK", "LOCAL_SIZE"};
  if (launcher == "mpi" && !machine.env("OMPI_COMM_WORLD_RANK")) {
    return {"PMI_RANK", "MPI_LOCALRANKID", "NODE_RANK", "MPI_LOCALNRANKS"};
  }
  if (launcher == "mpi") {
    return {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "NODE_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE"};
  }
  return {"RANK", "LOCAL_RANK", "NODE_RANK", nullptr};
}

Variables topology_variables(const Machine& machine) {
  Variables env;
  for (const auto name : split(kTopology, ' ')) {
    if (auto value = machine.env(std::string(name))) env.emplace(name, std::move(*value));
  }
  // Of these, only that they are set matters.
  if (machine.env("TORCHELASTIC_RUN_ID")) env["TORCHELASTIC_RUN_ID"] = "none";
  if (machine.env("KUBERNETES_PORT")) env["KUBERNETES_PORT"] = "tcp://127.0.0.1:443";
  // Virtual GPUs have other UUIDs than the real ones.
  if (const auto ids = env.find("CUDA_VISIBLE_DEVICES");
      ids != env.end() && (ids->second.starts_with("GPU-") || ids->second.starts_with("MIG-"))) {
    std::vector<int> numbers(ids->second.starts_with("MIG-") ? 1 : split(ids->second, ',').size());
    std::iota(numbers.begin(), numbers.end(), 0);
    ids->second = fmt::to_string(fmt::join(numbers, ","));
  }
  return env;
}

bool is_loopback(std::string_view address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

bool is_host_name(std::string_view address) {
  return !is_loopback(address) && address.find(':') == std::string_view::npos &&
         address.find_first_not_of("0123456789.") != std::string_view::npos;
}

class Describer {
 public:
  Describer(const CaptureOptions& options, const Machine& machine, std::string launcher)
      : options_(options),
        machine_(machine),
        launcher_(std::move(launcher)),
        env_(topology_variables(machine)) {}

  /// For variables that the framework refuses. One process that has them is refused alike.
  YAML::Node one_process() {
    write_cluster(1, gpus_per_node());
    share(env_);
    return scenario_;
  }

  YAML::Node whole_launch(const ClusterFacts& facts) {
    facts_ = facts;
    if (facts.world_size > test::kMaxProcesses || facts.num_nodes > test::kMaxProcesses) {
      throw MisconfigurationError(
          fmt::format("A scenario can have up to {} processes.", test::kMaxProcesses));
    }
    const std::vector<int> counts = processes_per_node();
    const int nodes = static_cast<int>(counts.size());
    const bool even = std::ranges::count(counts, counts.front()) == nodes;
    const bool one_host = launcher_ == "torchrun" && nodes > 1 && !in_slurm() &&
                          is_loopback(facts.main_address.value_or(""));
    write_cluster(one_host ? 1 : nodes, gpus_per_node());

    if (!facts.creates_processes_externally) {
      share({"MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"});
    } else if (launcher_ == "lsf") {
      scenario_["launcher"]["kind"] = "lsf";
      scenario_["launcher"]["tasks_per_node"] = counts.front();
      scenario_["cluster"]["env"]["MASTER_PORT"] = std::to_string(*facts.main_port);
    } else if (launcher_ == "slurm" && (even || !facts.obstacle.empty())) {
      write_slurm(nodes, *facts.world_size, counts.front());
      share({"MASTER_ADDR", "MASTER_PORT"});
    } else if (launcher_ == "torchrun" && even && !one_host) {
      write_torchrun(nodes, counts.front());
    } else if (launcher_ == "mpi" && even && facts.obstacle.empty()) {
      scenario_["launcher"]["kind"] = "mpi";
      scenario_["launcher"]["options"] =
          fmt::format("-n {} --map-by ppr:{}:node", *facts.world_size, counts.front());
      share({"MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"});
    } else {
      write_manual(counts, one_host);
    }
    return scenario_;
  }

 private:
  std::optional<std::string> text(const std::string& name) const {
    return env_.contains(name) ? std::optional(env_.at(name)) : std::nullopt;
  }

  std::optional<int> count(const std::string& name) const {
    const auto number = parse_integer(text(name).value_or(""));
    return number > 0 && number <= test::kMaxProcesses ? number : std::nullopt;
  }

  bool in_slurm() const { return count("SLURM_NNODES") && text("SLURM_JOB_ID"); }

  void share(std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (const auto value = text(name)) scenario_["cluster"]["env"][name] = *value;
    }
  }

  void share(const Variables& env) {
    for (const auto& [name, value] : env) scenario_["cluster"]["env"][name] = value;
  }

  /// The variables come first, since a build without CUDA sees no GPU.
  int gpus_per_node() const {
    if (const auto allocated = count("SLURM_GPUS_ON_NODE")) return *allocated;
    if (facts_.private_gpus == true) {
      return facts_.local_world_size.value_or(1) *
             std::min(count("SLURM_GPUS_PER_TASK").value_or(1), test::kMaxGpusPerNode);
    }
    const auto ids = text("CUDA_VISIBLE_DEVICES");
    if (!ids) return machine_.gpu_count();
    std::vector<int> any(test::kMaxGpusPerNode);
    std::iota(any.begin(), any.end(), 0);
    const std::vector<int> visible = test::visible_gpus(*ids, any);
    return visible.empty() ? 0 : std::ranges::max(visible) + 1;
  }

  /// Slurm tells every node's count. Elsewhere the other nodes share the rest evenly.
  std::vector<int> processes_per_node() const {
    if (launcher_ == "kubeflow")
      return std::vector(count("PET_NNODES").value_or(*facts_.world_size), 1);
    if (!facts_.creates_processes_externally) {
      return std::vector(
          options_.num_nodes.value_or(std::min(facts_.node_rank, test::kMaxProcesses) + 1), 1);
    }
    if (launcher_ == "slurm") {
      const auto counts = unfold_counts(text("SLURM_STEP_TASKS_PER_NODE").value_or(""));
      if (counts && std::reduce(counts->begin(), counts->end(), int64_t{0}) == facts_.world_size)
        return *counts;
    }
    const int size = facts_.world_size.value_or(std::max(gpus_per_node(), 1));
    const auto known_nodes = facts_.num_nodes ? facts_.num_nodes : options_.num_nodes;
    const int here =
        std::clamp(facts_.local_world_size.value_or(size / known_nodes.value_or(1)), 1, size);
    const int others = std::min(known_nodes.value_or((size + here - 1) / here) - 1, size - here);
    std::vector<int> counts;
    counts.reserve(others + 1);
    for (int i = 0; i < others; ++i) counts.push_back((size - here + others - 1 - i) / others);
    counts.insert(counts.begin() + std::min(facts_.node_rank, others), here);
    return counts;
  }

  void write_cluster(int nodes, int gpus) {
    YAML::Node cluster = scenario_["cluster"];
    const auto list =
        text("SLURM_STEP_NODELIST") ? text("SLURM_STEP_NODELIST") : text("SLURM_NODELIST");
    const std::string address = facts_.main_address.value_or("");
    if (list && in_slurm() && (launcher_ == "slurm" || launcher_ == "torchrun") &&
        facts_.world_size) {
      cluster["nodes"] = *list;
    } else if (is_host_name(address)) {
      cluster["nodes"] = nodes == 1 ? address : fmt::format("{},peer[1-{}]", address, nodes - 1);
    } else {
      cluster["nodes"] = nodes;
    }
    cluster["gpus_per_node"] = gpus;
  }

  void write_slurm(int nodes, int tasks, int tasks_here) {
    std::string options =
        fmt::format("--nodes={} --ntasks={} --ntasks-per-node={}", nodes, tasks,
                    std::max(count("SLURM_NTASKS_PER_NODE").value_or(0), tasks_here));
    if (const int gpus = gpus_per_node(); gpus > 0) options += fmt::format(" --gres=gpu:{}", gpus);
    if (const auto binding = gpu_binding(tasks_here)) options += " --gpu-bind=" + *binding;
    if (const auto order = text("SLURM_DISTRIBUTION");
        order && order->starts_with("cyclic") && tasks > nodes) {
      options += " --distribution=cyclic";
    }
    YAML::Node launcher = scenario_["launcher"];
    launcher["kind"] = "slurm";
    launcher["options"] = options;
    if (const auto id = parse_integer<int64_t>(text("SLURM_JOB_ID").value_or("")))
      launcher["job_id"] = *id;
    if (text("SLURM_JOB_ID") && !text("SLURM_STEP_ID") && text("SLURM_PROCID").value_or("0") == "0")
      launcher["srun"] = false;
  }

  std::optional<std::string> gpu_binding(int tasks_here) const {
    if (auto binding = text("SLURM_GPU_BIND")) return binding;
    for (const char* name : {"SLURMD_TRES_BIND", "SLURM_TRES_BIND"}) {
      const std::string binding = text(name).value_or("");
      if (const size_t at = binding.find("gpu:"); at != std::string::npos) {
        return std::string(split(std::string_view(binding).substr(at + 4), '+').front());
      }
    }
    if (facts_.private_gpus != true) return std::nullopt;
    return fmt::format("per_task:{}", std::max(gpus_per_node() / tasks_here, 1));
  }

  void write_torchrun(int agents, int workers) {
    std::string options = fmt::format("--nnodes={} --nproc-per-node={}", agents, workers);
    if (facts_.main_port) options += fmt::format(" --master-port={}", *facts_.main_port);
    if (in_slurm()) {
      const int nodes = *count("SLURM_NNODES");
      const int tasks = count("SLURM_NTASKS").value_or(nodes);
      write_slurm(nodes, tasks, (tasks + nodes - 1) / nodes);
      scenario_["launcher"]["torchrun"] = options;
      return;
    }
    // The framework has checked the address for blanks, but not for what a shell would expand.
    const std::string address = facts_.main_address.value_or("'");
    if (address.find('\'') == std::string::npos)
      options += fmt::format(" --master-addr='{}'", address);
    scenario_["launcher"]["kind"] = "torchrun";
    scenario_["launcher"]["options"] = options;
    share({"CUDA_VISIBLE_DEVICES"});
  }

  void write_manual(const std::vector<int>& counts, bool one_host) {
    const RankVariables names = rank_variables(launcher_, machine_);
    const int most = std::ranges::max(counts);
    const bool bound = launcher_ == "slurm" && facts_.private_gpus == true;
    Variables shared = env_;
    if (bound) {
      shared.erase("CUDA_VISIBLE_DEVICES");
      shared.erase("SLURM_GPUS_ON_NODE");
      scenario_["cluster"]["gpus_per_node"] = most;
    }
    if (launcher_ == "mpi" && facts_.main_address) shared["MASTER_ADDR"] = *facts_.main_address;

    YAML::Node processes;
    int rank = 0;
    for (int node = 0; node < std::ssize(counts); ++node) {
      for (int local_rank = 0; local_rank < counts[node]; ++local_rank, ++rank) {
        YAML::Node process;
        process.SetStyle(YAML::EmitterStyle::Flow);
        process["node"] = one_host ? 0 : node;
        for (const auto& [name, value] : {std::pair{names.rank, rank},
                                          {names.local_rank, local_rank},
                                          {names.node_rank, node},
                                          {names.local_size, counts[node]},
                                          {bound ? "CUDA_VISIBLE_DEVICES" : nullptr, local_rank}}) {
          if (name == nullptr) continue;
          process["env"][name] = value;
          shared.erase(name);
        }
        processes.push_back(process);
      }
    }
    share(shared);
    scenario_["launcher"]["kind"] = "manual";
    scenario_["launcher"]["processes"] = processes;
  }

  const CaptureOptions& options_;
  const Machine& machine_;
  std::string launcher_;
  Variables env_;
  ClusterFacts facts_;
  YAML::Node scenario_{YAML::NodeType::Map};
};

}  // namespace

void capture(const CaptureOptions& options, const Machine& machine, std::ostream& out,
             std::ostream& err) {
  const auto environment = detect_environment(machine);
  const std::string launcher = environment->name();
  const auto rank = parse_integer(machine.env(rank_variables(launcher, machine).rank).value_or(""));
  if (rank > 0 && !options.any_rank) {
    err << fmt::format("Rank {} leaves the scenario to rank 0. Add --any-rank to print it here.\n",
                       *rank);
    return;
  }

  std::optional<ClusterFacts> facts;
  try {
    facts = environment->read(machine);
  } catch (const MisconfigurationError& error) {
    err << fmt::format("The scenario has this process alone, because: {}\n", error.what());
  }
  Describer describer(options, machine, launcher);
  YAML::Node scenario;
  scenario["version"] = 1;
  scenario["name"] = fmt::format("A captured {} launch", launcher);
  for (const auto& entry : facts ? describer.whole_launch(*facts) : describer.one_process()) {
    scenario[entry.first] = entry.second;
  }
  YAML::Node trainer = scenario["trainer"];
  trainer["strategy"] = "ddp";
  trainer["max_steps"] = 2;
  if (options.devices) trainer["devices"] = *options.devices;
  if (options.num_nodes) trainer["num_nodes"] = *options.num_nodes;
  out << YAML::Dump(scenario) + "\n";
}

void capture_command(const CaptureOptions& options) {
  capture(options, current_host(), std::cout, std::cerr);
}

}  // namespace lockstep::tools
