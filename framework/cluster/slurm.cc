#include <algorithm>
#include <cstdint>

#include <fmt/format.h>

#include "lockstep/framework/cluster/environments.h"
#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/framework/cluster/internal/variables.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

using internal::counted;
using internal::parse_integer;
using internal::read_count;
using internal::read_index;

/// The batch script gets a task's variables too, as task 0, but belongs to no step.
bool in_batch_script(const Machine& machine) {
  return machine.env("SLURM_JOB_ID") && !machine.env("SLURM_STEP_ID") &&
         !machine.env("SLURM_STEPID") && machine.env("SLURM_PROCID").value_or("0") == "0";
}

/// Applies `read` to the step's host list, or else the job's.
template <typename Result>
std::optional<Result> from_host_list(const Machine& machine, Result (*read)(std::string_view)) {
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"}) {
    const auto list = machine.env(name);
    if (!list) continue;
    try {
      return read(*list);
    } catch (const MisconfigurationError& error) {
      throw MisconfigurationError(fmt::format("{} is malformed. {}", name, error.what()));
    }
  }
  return std::nullopt;
}

/// Entry `node` of counts that are folded like "2(x3),1".
std::optional<int> unfold(const Machine& machine, const char* name, int node) {
  const auto text = machine.env(name);
  if (!text) return std::nullopt;
  const auto counts = unfold_counts(*text);
  if (counts && node < std::ssize(*counts)) return (*counts)[node];
  internal::refuse_variable(name, *text, "a task count for every node, such as 4(x2),3");
}

std::optional<int> tasks_on_node(const Machine& machine, const ClusterFacts& facts) {
  if (auto tasks = unfold(machine, "SLURM_STEP_TASKS_PER_NODE", facts.node_rank)) return tasks;
  if (facts.num_nodes == 1 || facts.world_size == 1) return facts.world_size;
  if (auto tasks = unfold(machine, "SLURM_TASKS_PER_NODE", facts.node_rank)) return tasks;
  // --ntasks-per-node is only a cap where --ntasks is given too.
  const auto cap = read_count(machine, {"SLURM_NTASKS_PER_NODE"});
  if (cap && facts.num_nodes && int64_t{*cap} * *facts.num_nodes == facts.world_size) return cap;
  return std::nullopt;
}

std::optional<bool> has_private_gpus(const Machine& machine) {
  const auto holds = [&](const char* name, const char* word) {
    return machine.env(name).value_or("").find(word) != std::string::npos;
  };
  const auto bound = [&](const char* kind) {
    return holds("SLURMD_TRES_BIND", kind) || holds("SLURM_TRES_BIND", kind) ||
           holds("SLURM_GPU_BIND", kind);
  };
  if (bound("none")) return false;
  if (bound("per_task") || machine.env("SLURM_GPUS_PER_TASK") ||
      holds("SLURM_TRES_PER_TASK", "gpu")) {
    return true;
  }
  return std::nullopt;
}

std::string explain_shortfall(const Machine& machine, const ClusterFacts& facts) {
  const auto per_node = read_count(machine, {"SLURM_NTASKS_PER_NODE"});
  const int64_t nodes = facts.num_nodes.value_or(1);
  if (!per_node || *facts.world_size > nodes * (*per_node - 1)) return "";
  return fmt::format("--ntasks={} overrides --ntasks-per-node={}: remove it, or set it to {}",
                     *facts.world_size, *per_node, nodes * *per_node);
}

std::optional<uint64_t> read_id(const Machine& machine, const char* name) {
  const auto text = machine.env(name);
  if (!text) return std::nullopt;
  const auto id = parse_integer<uint64_t>(*text);
  if (!id) internal::refuse_variable(name, *text, "a whole number");
  return id;
}

std::optional<int> port_of_job(const Machine& machine) {
  const auto id = read_id(machine, "SLURM_JOB_ID");
  if (!id) return std::nullopt;
  return 15000 + static_cast<int>(*id % 10000);
}

}  // namespace

bool SlurmEnvironment::detect(const Machine& machine) {
  const auto above_one = [&](const char* name) {
    return parse_integer(machine.env(name).value_or("")).value_or(0) > 1;
  };
  // In an interactive allocation the user runs the program by hand, unless through a further srun.
  const auto job_name = machine.env("SLURM_JOB_NAME");
  if (job_name == "bash" || job_name == "interactive") {
    return above_one("SLURM_STEP_NUM_TASKS") && !machine.env("SLURM_PTY_PORT");
  }
  if (machine.env("SLURM_NTASKS")) return true;
  return in_batch_script(machine) && above_one("SLURM_JOB_NUM_NODES") && !machine.env("NODE_RANK");
}

ClusterFacts SlurmEnvironment::read(const Machine& machine) const {
  ClusterFacts facts{
      .creates_processes_externally = true,
      .num_nodes =
          read_count(machine, {"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"}),
      .main_address = internal::read_main_address(machine),
      .main_port = internal::read_main_port(machine),
  };
  if (!facts.num_nodes) facts.num_nodes = from_host_list(machine, count_hosts);
  if (!facts.main_address) facts.main_address = from_host_list(machine, first_host);
  if (!facts.main_port) facts.main_port = port_of_job(machine);
  const int tasks = read_count(machine, {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"})
                        .value_or(facts.num_nodes.value_or(1));
  facts.world_size = tasks;

  const auto index = [&](const char* name, bool can_only_be_zero) {
    return can_only_be_zero ? read_index(machine, {name}).value_or(0)
                            : internal::require_index(machine, name, "srun");
  };
  facts.global_rank = index("SLURM_PROCID", tasks == 1);
  const bool batch = in_batch_script(machine);
  facts.local_rank = index("SLURM_LOCALID", tasks == 1 || batch);
  facts.node_rank = index("SLURM_NODEID", tasks == 1 || batch || facts.num_nodes == 1);
  facts.local_world_size = tasks_on_node(machine, facts);
  facts.allocated_gpus = read_index(machine, {"SLURM_GPUS_ON_NODE"});
  facts.private_gpus = has_private_gpus(machine);
  facts.shortfall = explain_shortfall(machine, facts);

  if (batch && tasks > 1) {
    facts.obstacle = fmt::format(
        "Rendezvous expects {}, but {} never launched: this process is the batch step, not an srun "
        "task. Put srun before the command.",
        counted(tasks, "rank"),
        tasks == 2 ? "rank 1 was" : fmt::format("ranks 1-{} were", tasks - 1));
  }
  return facts;
}

std::string SlurmEnvironment::how_to_get_processes(int per_node) const {
  return fmt::format("have srun start the program with --ntasks-per-node={}", per_node);
}

std::string SlurmEnvironment::how_to_get_nodes(int nodes) const {
  return fmt::format("ask Slurm for --nodes={}", nodes);
}

std::vector<std::string> SlurmEnvironment::requeue_command(const Machine& machine) const {
  const auto array = read_id(machine, "SLURM_ARRAY_JOB_ID");
  const auto task = read_id(machine, "SLURM_ARRAY_TASK_ID");
  // One task of an array has the array's own id, which would requeue all of them.
  if (array && task) return {"scontrol", "requeue", fmt::format("{}_{}", *array, *task)};
  if (const auto job = read_id(machine, "SLURM_JOB_ID"))
    return {"scontrol", "requeue", std::to_string(*job)};
  return {};
}

}  // namespace lockstep
