#include "lockstep/job_files/internal/training.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/addresses.h"
#include "lockstep/job_files/internal/env_rendezvous.h"
#include "lockstep/job_files/internal/process.h"

namespace lockstep::test::launchers {
namespace {

ProgramKind kind_of(const Start& start) {
  const std::string& first = start.command.front().text;
  const auto python = [](const Word& word) {
    return is_python(word.text) || word.text.ends_with(".py");
  };
  if (python(start.command.front())) return ProgramKind::kPython;
  // What is installed in a bin folder is as likely a launcher as a program.
  const bool own_binary =
      first.find('/') != std::string::npos && ("/" + first).find("/bin/") == std::string::npos;
  return own_binary && start.unseen.empty() && std::ranges::none_of(start.command, python)
             ? ProgramKind::kCompiled
             : ProgramKind::kOther;
}

/// Near enough to compare starts. A count such as "gpu" stands for all that a node may have.
int64_t processes_of(const Start& start) {
  const Option* workers = start.runs.front().options.find("nproc-per-node");
  return std::ssize(start.runs) * (workers == nullptr
                                       ? 1
                                       : lockstep::internal::parse_integer(workers->values.front())
                                             .value_or(kMaxGpusPerNode));
}

bool names_training(const Start& start) {
  return base_name(program_name(start.command)).find("train") != std::string::npos;
}

[[noreturn]] void refuse_for_lack_of_program(const Surroundings& world) {
  if (world.at.failed_exit == 0) {
    const std::string& tested = world.at.tested;
    throw Refusal(0,
                  "The job starts no program that could be the training. " +
                      (tested.empty() ? "If a file that it sources does, put that beside it."
                                      : fmt::format("That may be because {}. {}", *doubt(tested),
                                                    how_to_settle(tested))),
                  Certainty::kNoProgram);
  }
  throw Refusal(
      world.at.failed_exit,
      fmt::format("The script exits here, and so starts no program. {}",
                  world.at.tested.empty()
                      ? "Give its arguments after --, and its variables with --set NAME=VALUE."
                      : how_to_settle(world.at.tested)),
      Certainty::kNoProgram);
}

/// A launcher's start counts above a plain command, then a larger above a smaller, then a later
/// above an earlier.
const Start& pick_training(const std::vector<Start>& starts, Surroundings& world) {
  const auto weight = [](const Start& start) {
    const bool own_program = program_name(start.command).find_first_of("./") != std::string::npos ||
                             is_python(start.command.front().text) || !start.unseen.empty();
    return std::tuple(start.by_agents, processes_of(start), names_training(start),
                      start.by_launcher(), own_program);
  };
  if (starts.empty()) refuse_for_lack_of_program(world);
  const Start* best = &starts.front();
  for (const Start& start : starts) {
    if (weight(start) >= weight(*best)) best = &start;
  }
  const bool launched = best->by_agents || best->by_launcher();
  if (world.at.failed_exit != 0 && !launched) refuse_for_lack_of_program(world);
  for (const Start& start : starts) {
    const bool rival =
        &start == best || start.by_agents || (start.by_launcher() && !best->by_agents);
    if (rival && start.condition)
      require_known(outcome_of(*start.condition), "Whether this runs", start.line);
    // As in srun bash -c '$ACTIVATE && python run.py'.
    const bool prepares = &start < best && start.by_launcher() && start.line == best->line &&
                          start.command.size() == 1 && is_mark(start.command.front().text) &&
                          kind_of(*best) == ProgramKind::kPython;
    // What cannot be seen may be the training, unless something else plainly is.
    const bool plain =
        best->by_agents || prepares ||
        (best->unseen.empty() && (best->runs.size() > start.runs.size() || names_training(*best)));
    if (!start.unseen.empty() &&
        (&start == best || !plain ||
         (!best->by_agents && is_other_launcher(base_name(start.command.front().text))))) {
      world.remarks.warn("unknown_value", start.line, start.unseen);
      world.remarks.leave_open(start.line, start.unseen);
    }
  }
  return *best;
}

/// Leaves the variables as the program would get them, and says where that took a guess.
void settle_variables(ProcessSpec& process, const std::string& first_host, Remarks& remarks,
                      JobFile& job) {
  constexpr std::string_view kDeciding =
      "MASTER_ADDR MASTER_PORT RANK LOCAL_RANK NODE_RANK WORLD_SIZE CUDA_VISIBLE_DEVICES";
  for (auto entry = process.env.begin(); entry != process.env.end();) {
    auto& [name, value] = *entry;
    const auto reason = doubt(value);
    const bool guessed = reason && has_unknown(value);
    const bool meeting_point = name == "MASTER_ADDR" || name == "MASTER_PORT";
    const bool left_out = guessed && !meeting_point;
    if (reason) {
      const std::string settle = how_to_settle(value);
      value = !guessed ? with_unset_as_empty(value) : name == "MASTER_ADDR" ? first_host : "29500";
      if (is_among(name, kDeciding)) {
        const std::string guess =
            left_out ? fmt::format("{} is left out of this check, because {}.", name, *reason)
                     : fmt::format("{} is taken to be \"{}\", because {}.", name, value, *reason);
        remarks.warn("unknown_value", line_of(job, name),
                     guessed ? guess : guess + " Check the spelling and letter case of that name.");
        if (job.doubt.empty() && (left_out || !guessed))
          job.doubt = fmt::format("{} {}", guess, settle);
      }
    }
    entry = left_out ? process.env.erase(entry) : std::next(entry);
  }
}

void resolve_main_address(Remarks& remarks, JobFile& job) {
  const ProcessSpec& first = job.launch.processes.front();
  if (!first.env.contains("MASTER_ADDR")) return;
  const std::string& address = first.env.at("MASTER_ADDR");
  // What is not one name at all is for the Trainer to refuse.
  if (address.empty() || address.find_first_of(",[: \n") != std::string::npos) return;
  if (address == "0.0.0.0" && job.cluster.nodes.size() == 1)
    job.launch.host_aliases.emplace(address, 0);
  if (is_loopback(address)) return;
  if (const auto node = find_node(address, job.cluster, job.launch)) {
    if (address != job.cluster.nodes[*node].name) job.launch.host_aliases.emplace(address, *node);
  } else if (job.launch.processes.size() > 1 || job.gpus_per_process > 1) {
    leave_host_open(address, line_of(job, "MASTER_ADDR"), remarks);
  }
}

void describe_program(const Start& start, Remarks& remarks, JobFile& job) {
  job.program = program_name(start.command);
  job.program_kind = kind_of(start);
  job.launchers = start.context.launchers;
  job.starts_workers = start.by_agents;
  job.line = start.line;
  for (const auto& [name, line] : start.context.lines) job.lines[name] = line;
  note_lines(start.runs.front().options, job);
  for (const char* name : {"rdzv-endpoint", "master-addr", "master-port"}) {
    const Option* option = start.runs.front().options.find(name);
    if (option == nullptr || !has_unknown(option->values.front())) continue;
    remarks.warn("unknown_value", option->line,
                 fmt::format("--{} is taken to be right, because {}.", name,
                             *doubt(option->values.front())));
  }
  const auto devices =
      find_argument(start.command, {"devices", "gpus", "num_gpus", "num_devices", "gpus_per_node",
                                    "trainer.devices", "trainer.gpus"});
  if (devices && !devices->text.empty() && devices->text != "0" &&
      devices->text.find_first_not_of("0123456789, []") == std::string::npos) {
    job.devices = devices->text;
  }
  if (const auto nodes =
          find_argument(start.command, {"num_nodes", "nodes", "nnodes", "trainer.num_nodes"})) {
    job.num_nodes = lockstep::internal::parse_integer(nodes->text);
  }
}

/// Commands that run side by side are one job, unless each says that it is whole.
std::vector<Agent> runs_of_one_job(const Start& start, Remarks& remarks) {
  if (start.first_runs == start.runs.size()) return start.runs;
  const Agent& first = start.runs.front();
  if (start.by_agents) {
    const Option* option = first.options.find("nnodes");
    const Variables& env = first.process.env;
    const std::string nodes = option != nullptr            ? option->values.front()
                              : env.contains("PET_NNODES") ? env.at("PET_NNODES")
                                                           : "1";
    if (nodes != std::to_string(start.first_runs)) return start.runs;
    remarks.warn("unknown_value", start.line,
                 "Several jobs run side by side. The first is checked.");
    return {start.runs.begin(), start.runs.begin() + static_cast<int>(start.first_runs)};
  }
  if (start.by_launcher() || !first.process.env.contains("RANK") ||
      !first.process.env.contains("WORLD_SIZE")) {
    remarks.leave_open(start.line, fmt::format("{} is started several times side by side. Whether "
                                               "these are one job is up to the program.",
                                               program_name(start.command)));
  }
  return start.runs;
}

std::vector<ProcessSpec> start_agents(const std::vector<Agent>& agents, const JobFile& job,
                                      int restart_count, Remarks& remarks) {
  const std::string& launcher = agents.front().launcher;
  try {
    return start_workers(agents, job.cluster, job.launch, restart_count, remarks);
  } catch (const Refusal& refusal) {
    if (launcher == "torchrun" || refusal.certainty() == Certainty::kUnknown) throw;
    const char* note = launcher == "accelerate launch"
                           ? " accelerate runs torchrun, and calls these options --num_machines, "
                             "--machine_rank, --rdzv_backend and --main_process_ip."
                       : launcher == "tune run" ? " tune run is torchrun, and has its options."
                                                : "";
    const bool repeated = launcher == "deepspeed" && job.tasks > 1 && std::ssize(agents) > 1 &&
                          std::ranges::count(agents, "0", [](const Agent& agent) {
                            return agent.options.text("node-rank").value_or("");
                          }) == job.tasks;
    if (repeated) {
      refuse(refusal.line(),
             "deepspeed runs {} times, and each starts a whole job. Run it once, with a host file "
             "if there are several nodes.",
             job.tasks);
    }
    throw Refusal(refusal.line(), refusal.what() + std::string(note), refusal.certainty(),
                  refusal.condition());
  }
}

/// Without device cgroups, a script may name GPUs by numbers that only its cluster has.
void note_hidden_gpus(JobFile& job) {
  const ProcessSpec& first = job.launch.processes.front();
  const auto listed = first.env.find("CUDA_VISIBLE_DEVICES");
  if (listed == first.env.end() || !job.doubt.empty()) return;
  if (std::ssize(lockstep::internal::split(listed->second, ',')) > job.gpus_per_process &&
      job.gpus_per_process < job.cluster.nodes[first.node].gpus) {
    job.doubt = fmt::format("CUDA_VISIBLE_DEVICES={} names GPUs that the job may or may not reach.",
                            listed->second);
  }
}

/// Only NCCL needs a GPU for each rank.
void note_other_backend(const Start& start, JobFile& job) {
  const auto& processes = job.launch.processes;
  const int node = processes.front().node;
  const auto here = std::ranges::count(processes, node, &ProcessSpec::node);
  const int gpus = job.starts_workers ? job.gpus_per_process : job.cluster.nodes[node].gpus;
  if (!job.doubt.empty() || gpus == 0 || here <= gpus) return;
  for (const Word& word : start.command) {
    const std::string text = lockstep::internal::lower_case(word.text);
    if (is_among(text.substr(text.find('=') + 1),
                 "gloo cpu --cpu --use-cpu --use_cpu --no-cuda --no_cuda")) {
      job.doubt =
          fmt::format("{} is given {}, and without NCCL its ranks need no GPU of their own.",
                      job.program, word.text);
    }
  }
}

}  // namespace

void note_lines(const Options& options, JobFile& job) {
  for (const Option& option : options.all()) {
    if (option.line > 0) job.lines["--" + option.name] = option.line;
  }
}

const Start& launch_training(const Tracer& tracer, int restart_count, Surroundings& world,
                             JobFile& job) {
  Remarks& remarks = world.remarks;
  const Start& start = pick_training(tracer.starts(), world);
  if (!start.doubt.empty()) job.doubt = start.doubt;
  world.at.doubt = job.doubt;
  describe_program(start, remarks, job);
  const std::vector<Agent> runs = runs_of_one_job(start, remarks);
  job.tasks = std::min(start.tasks, static_cast<int>(runs.size()));
  auto& processes = job.launch.processes;
  processes.clear();
  if (start.by_agents) {
    processes = start_agents(runs, job, restart_count, remarks);
  } else {
    for (const Agent& run : runs) processes.push_back(run.process);
  }
  const std::string& first_host = job.cluster.nodes[processes.front().node].name;
  for (ProcessSpec& process : processes) settle_variables(process, first_host, remarks, job);
  job.gpus_per_process = visible_gpu_count(processes.front(), job.cluster);
  note_hidden_gpus(job);
  note_other_backend(start, job);
  resolve_main_address(remarks, job);
  if (!start.by_agents && job.program_kind != ProgramKind::kCompiled)
    check_env_rendezvous(start, job, remarks);
  return start;
}

}  // namespace lockstep::test::launchers
