// Tracer: the launchers.

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/accelerate.h"
#include "lockstep/job_files/internal/addresses.h"
#include "lockstep/job_files/internal/deepspeed.h"
#include "lockstep/job_files/internal/lsf.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_step.h"
#include "lockstep/job_files/internal/tracer.h"

namespace lockstep::test::launchers {

std::string Tracer::run_launcher(const LauncherCall& call, const ProcessSpec& process) {
  if (call.words.size() == 1 &&
      is_among(call.words.front().text, "-h --help --usage -V -version --version --mpi=list")) {
    return unknown(call.name);
  }
  const std::string outer_doubt = world_.at.doubt;
  context_.launchers.push_back(call.name);
  std::string output;
  if (call.kind == LauncherKind::kSrun) {
    output = run_srun(call, process);
  } else if (call.kind == LauncherKind::kMpirun) {
    output = run_mpirun(call, process);
  } else if (call.kind == LauncherKind::kJsrun) {
    Command words = call.words;
    const Options options = take_options(call, jsrun_table(), words);
    output = run_each(words, start_resource_sets(options, process, allocation_.cluster, call.line),
                      call.line);
  } else if (call.kind == LauncherKind::kRemoteShell) {
    output = run_remotely(call, process);
  } else {
    output = run_agents(call, process);
  }
  context_.launchers.pop_back();
  world_.at.doubt = outer_doubt;
  return output;
}

Options Tracer::take_options(const LauncherCall& call, const OptionTable& table, Command& words) {
  Options options = table.parse(words);
  // A blank after a backslash becomes a word of its own, and the line does not go on.
  if (words.empty() || words.front().text == " " || words.front().text == "\t") {
    // The last option may have taken the program for its value.
    if (!call.words.empty())
      require_known(call.words.back().text, call.words.back().text, call.line);
    refuse(call.line,
           "{} is given no program. If the command goes on in the next line, end this one "
           "with a backslash and nothing after it.",
           call.name);
  }
  if (const auto& word = options.unread) {
    world_.at.doubt = fmt::format("{} may hold options of {}. {}", shown(word->text), call.name,
                                  how_to_settle(word->text));
    if (has_unknown(word->text) && word->text != words.front().text) {
      world_.remarks.warn("unknown_value", word->line,
                          fmt::format("{} is taken to leave the layout alone.", shown(word->text)));
    }
  }
  if (std::ranges::count(words, ":", &Word::text) > 0) {
    cannot_tell(call.line, "Several programs in one {} are not simulated.", call.name);
  }
  for (const Option& option : options.all()) context_.lines["--" + option.name] = option.line;
  return options;
}

std::string Tracer::run_srun(const LauncherCall& call, const ProcessSpec& process) {
  if (!allocation_.slurm) {
    cannot_tell(
        call.line,
        "srun runs outside a Slurm job, where it makes one of its own, if Slurm is there at all.");
  }
  Command words = call.words;
  const Options options = take_options(call, srun_table(), words);
  warn_of_foreign_options(options, "srun", world_.remarks);
  // A plugin's option may have taken the next word for its value.
  if (!options.foreign.empty() &&
      call.words[call.words.size() - words.size() - 1].text == options.foreign.back().text &&
      words.size() > 1 && words[1].text.starts_with('-') && !is_python(words[0].text) &&
      !is_shell(base_name(words[0].text)) && !find_launcher(words)) {
    cannot_tell(call.line, "{0} may or may not take a value. Write {0}=VALUE if it does.",
                options.foreign.back().text);
  }
  std::vector<ProcessSpec> tasks;
  try {
    check_conflicts(options, "srun", world_.remarks);
    tasks = start_step(*allocation_.slurm, allocation_.cluster,
                       {options, process.env, steps_++, call.line});
  } catch (const Refusal& refusal) {
    // The script goes on without a step that only keeps house.
    const std::string_view name = base_name(words.front().text);
    if ((!is_housekeeping(name) || unwrap(words)) && !is_among(name, "hostname echo nvidia-smi"))
      throw;
    if (refusal.certainty() != Certainty::kUnknown)
      world_.remarks.warn("refused_step", refusal.line(), refusal.what());
    return unknown("srun");
  }
  return run_each(words, tasks, call.line);
}

std::string Tracer::run_mpirun(const LauncherCall& call, const ProcessSpec& process) {
  Command words = call.words;
  Mpirun mpirun{take_options(call, mpirun_table(), words), process, allocation_.slots, call.line};
  for (const char* name : {"hostfile", "f"}) {
    const Option* path = mpirun.options.find(name);
    const Files::File* file =
        path != nullptr ? world_.files.written(path->values.front()) : nullptr;
    if (file != nullptr && !doubt(file->text)) {
      mpirun.host_file = file->text;
    } else if (path != nullptr) {
      world_.at.doubt =
          fmt::format("The hosts in {} cannot be known.", shown(path->values.front()));
    }
  }
  return run_each(words, start_ranks(mpirun, allocation_.cluster), call.line);
}

/// ssh [OPTIONS] HOST COMMAND, and LSF's blaunch [-z HOSTS | HOST] COMMAND.
std::string Tracer::run_remotely(const LauncherCall& call, const ProcessSpec& process) {
  const bool is_ssh = call.name == "ssh";
  Command words = call.words;
  std::optional<std::string> hosts;
  while (words.size() > 1 && words.front().text.starts_with('-')) {
    const bool has_value = is_among(words.front().text, "-o -p -i -l -F -J -L -R -z -u");
    if (words.front().text == "-z") hosts = words[1].text;
    words = words.subspan(has_value ? 2 : 1);
  }
  if (words.empty()) return unknown(call.name);
  const Cluster& cluster = allocation_.cluster;
  const std::string named = words.front().text.substr(words.front().text.find('@') + 1);
  if (!hosts && (is_ssh || doubt(named) || find_node(named, cluster, allocation_.launch))) {
    hosts = named;
    words = words.subspan(1);
  }
  if (words.empty()) return unknown(call.name);
  if (!hosts) hosts = slot_list(allocation_, ' ');
  std::ranges::replace(*hosts, '\n', ' ');
  std::vector<ProcessSpec> processes;
  for (const auto host : lockstep::internal::split(*hosts, ' ')) {
    if (host.empty()) continue;
    world_.budget.spend(4 * std::ssize(cluster.nodes) + 200 * std::ssize(process.env), call.line);
    const auto node = find_node(std::string(host), cluster, allocation_.launch);
    if (!node)
      return record_program(
          words, process,
          fmt::format("{} runs this on a host that is not known to be the job's.", call.name));
    processes.push_back({*node, is_ssh ? cluster.env : process.env});
  }
  std::string script;
  for (const Word& word : words) script += word.text + " ";
  const Words through_shell = {{"sh", call.line}, {"-c", call.line}, {script, call.line}};
  return run_each(is_ssh || words.size() == 1 ? Command(through_shell) : words, processes,
                  call.line);
}

std::string Tracer::run_agents(const LauncherCall& call, const ProcessSpec& process) {
  Command words = call.words;
  const OptionTable& table = call.kind == LauncherKind::kAccelerate  ? accelerate_table()
                             : call.kind == LauncherKind::kDeepspeed ? deepspeed_table()
                                                                     : torchrun_table();
  Agent agent{process, take_options(call, table, words), call.line, call.name};
  std::vector<Agent> agents;
  if (call.kind == LauncherKind::kDeepspeed) {
    agents = deepspeed_as_torchrun(agent, allocation_, world_);
  } else if (call.kind == LauncherKind::kAccelerate) {
    agents = {accelerate_as_torchrun(std::move(agent), allocation_, world_)};
  } else {
    // Without any of torchrun's options, tune runs the recipe in one process.
    if (call.kind == LauncherKind::kTune && agent.options.all().empty() && !agent.options.unread) {
      agent.options.add({"standalone", {}, call.line});
      agent.options.add({"nproc-per-node", {"1"}, call.line});
    }
    agents.push_back(std::move(agent));
  }
  record(words, std::move(agents), /*by_agents=*/true);
  return unknown(program_name(words));
}

std::string Tracer::run_each(Command words, const std::vector<ProcessSpec>& processes, int line) {
  processes_ += std::ssize(processes);
  if (processes_ > int64_t{2} * kMaxProcesses) {
    cannot_tell(line, "The script starts more than {} processes in all.", 2 * kMaxProcesses);
  }
  const auto outer_line =
      std::exchange(context_.launcher_line, context_.launcher_line.value_or(line));
  const bool background = std::exchange(context_.background, false);
  auto outer_runs = std::move(earlier_runs_);
  std::string output;
  for (const ProcessSpec& process : processes) {
    if (&process != &processes.front()) world_.budget.grant_process();
    earlier_runs_.clear();
    output += run(words, process);
  }
  earlier_runs_ = std::move(outer_runs);
  context_.launcher_line = outer_line;
  context_.background = background;
  if (!background && in_batch_script()) ++stage_;
  return output;
}

}  // namespace lockstep::test::launchers
