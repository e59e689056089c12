#include "lockstep/job_files/internal/tracer.h"

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "lockstep/framework/cluster/host_list.h"
#include "lockstep/job_files/internal/invisible.h"
#include "lockstep/job_files/internal/mpirun.h"
#include "lockstep/job_files/internal/process.h"
#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/shell/filters.h"
#include "lockstep/job_files/internal/shell/shell.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_step.h"

namespace lockstep::test::launchers {
namespace {

/// What each process may spend on following its own commands.
constexpr int64_t kWorkPerProcess = 100'000;

bool has_word(std::span<const Word> words, std::string_view prefix) {
  return std::ranges::any_of(words,
                             [&](const Word& word) { return word.text.starts_with(prefix); });
}

/// A blank after a backslash becomes a word of its own, and the line does not go on.
bool lacks_program(std::span<const Word> words) {
  return words.empty() || words.front().text == " " || words.front().text == "\t";
}

}  // namespace

void Tracer::run_script(std::string_view script, const ProcessSpec& process) {
  run_shell(script, 1, process, /*background=*/false);
}

void Tracer::run_beside_others(const Words& command, const ProcessSpec& process) {
  beside_others_ = true;
  earlier_runs_.clear();
  budget_.grant(kWorkPerProcess);
  run(command, process, /*background=*/false);
}

const Start* Tracer::training() const {
  const auto weight = [](const Start& start) {
    const std::string name = program_name(start.command);
    const bool own_program = name.find_first_of("./") != std::string::npos ||
                             is_python(base_name(start.command.front().text));
    return std::tuple(start.by_torchrun, start.runs.size(), name.find("train") != std::string::npos,
                      start.by_launcher, own_program);
  };
  const Start* best = nullptr;
  for (const Start& start : starts_) {
    if (best == nullptr || weight(start) >= weight(*best)) best = &start;
  }
  return best;
}

std::string Tracer::run(std::span<const Word> words, const ProcessSpec& process, bool background) {
  if (words.empty()) return "";
  const int line = words.front().line;
  const Budget::Nested nested(budget_, line);
  for (const Word& word : words) budget_.spend(30 + std::ssize(word.text), line);
  const std::string_view name = base_name(words.front().text);

  if (words.front().text.find(kNoBreakSpace) != std::string::npos) {
    refuse(line, "The shell finds no command \"{}\".", shown(words.front().text));
  }
  if (name == "wait" && !launcher_line_ && !beside_others_) ++stage_;
  if (name == "wait") return "";
  if (const auto inner = unwrap(words)) {
    const bool replaces_shell = name == "exec" && !launcher_line_ && !background;
    const bool outer = std::exchange(in_exec_, in_exec_ || replaces_shell);
    std::string output = run(*inner, process, background);
    in_exec_ = outer;
    return output;
  }
  if (name == "env") return run_env(words.subspan(1), process, background);
  if (name == "srun" || name == "mpirun" || name == "mpiexec")
    return run_launcher(words, process, background);
  if (name == "torchrun") return run_torchrun(words.subspan(1), line, process, background);
  if (is_python(name)) return run_python(words, process, background);
  if (name == "accelerate" && words.size() > 1 && words[1].text == "launch") {
    return record(words, {process, accelerate_as_torchrun(words, line), line}, true, background);
  }
  if (name == "bash" || name == "sh" || name == "zsh") {
    for (size_t i = 1; i + 1 < words.size() && words[i].text.starts_with('-'); ++i) {
      if (!words[i].text.starts_with("--") && words[i].text.find('c') != std::string::npos) {
        return run_shell(words[i + 1].text, words[i + 1].line, process, background);
      }
    }
  }
  if (auto output = query(words, process)) return std::move(*output);
  if (is_housekeeping(name)) return unknown(name);
  return record(words, {.process = process, .line = line}, /*by_torchrun=*/false, background);
}

std::string Tracer::run_shell(std::string_view script, int line, const ProcessSpec& process,
                              bool background) {
  Shell shell(process.env, cluster_.nodes[process.node].name, budget_,
              [&](const ShellCommand& command) {
                auto outer = std::exchange(lines_, command.env_lines);
                lines_.insert(outer.begin(), outer.end());
                std::string output =
                    run(command.words, {process.node, command.env, process.accessible_gpus},
                        background || command.background);
                lines_ = std::move(outer);
                return output;
              });
  return shell.run(script, line);
}

std::string Tracer::run_env(std::span<const Word> words, ProcessSpec process, bool background) {
  for (; !words.empty(); words = words.subspan(1)) {
    const std::string& text = words.front().text;
    const size_t name = name_length(text);
    if (text == "-u" && words.size() > 1) {
      words = words.subspan(1);
      process.env.erase(words.front().text);
    } else if (name > 0 && text[name] == '=') {
      process.env[text.substr(0, name)] = text.substr(name + 1);
    } else if (!text.starts_with('-')) {
      return run(words, process, background);
    }
  }
  return unknown("env");
}

std::string Tracer::run_launcher(std::span<const Word> words, const ProcessSpec& process,
                                 bool background) {
  const int line = words.front().line;
  const bool is_srun = base_name(words.front().text) == "srun";
  if (is_srun && job_ == nullptr) refuse(line, "srun runs outside a Slurm job. Remove it.");
  words = words.subspan(1);
  const Options options = (is_srun ? srun_table() : mpirun_table()).parse(words);
  if (lacks_program(words)) {
    refuse(line,
           "{} is given no program. If the command goes on in the next line, end this one "
           "with a backslash and nothing after it.",
           is_srun ? "srun" : "mpirun");
  }

  for (const Option& option : options.all()) lines_["--" + option.name] = option.line;
  std::vector<ProcessSpec> processes;
  if (is_srun) {
    processes = start_step(*job_, cluster_, {options, process.env, steps_++, line});
  } else {
    Mpirun mpirun{.options = options, .process = process, .line = line};
    if (job_ != nullptr) {
      for (const auto& node : job_->nodes) mpirun.allocation.push_back({node.node, node.tasks});
    }
    processes = start_ranks(mpirun, cluster_);
  }
  std::string output = run_each(words, processes, line);
  if (!background && !launcher_line_ && !beside_others_) ++stage_;
  return output;
}

std::string Tracer::run_each(std::span<const Word> words, const std::vector<ProcessSpec>& processes,
                             int line) {
  processes_ += std::ssize(processes);
  if (processes_ > 2 * kMaxProcesses) {
    refuse(line, "The script starts more than {} processes in all.", 2 * kMaxProcesses);
  }
  budget_.grant(kWorkPerProcess * std::ssize(processes));
  const auto outer_line = std::exchange(launcher_line_, launcher_line_.value_or(line));
  auto outer_runs = std::move(earlier_runs_);
  std::string output;
  for (const ProcessSpec& process : processes) {
    earlier_runs_.clear();
    output += run(words, process, /*background=*/false);
  }
  earlier_runs_ = std::move(outer_runs);
  launcher_line_ = outer_line;
  return output;
}

std::string Tracer::run_python(std::span<const Word> words, const ProcessSpec& process,
                               bool background) {
  const int line = words.front().line;
  for (size_t i = 1; i < words.size() && words[i].text.starts_with('-'); ++i) {
    if (words[i].text == "-c" || words[i].text == "-V" || words[i].text == "--version")
      return unknown("python");
    if (words[i].text != "-m" || i + 1 == words.size()) continue;
    const std::string& module = words[i + 1].text;
    if (module == "torch.distributed.run" || module == "torch.distributed.launch") {
      return run_torchrun(words.subspan(i + 2), line, process, background);
    }
    if (module == "pip" || module == "venv") return unknown("python");
  }
  return record(words, {.process = process, .line = line}, /*by_torchrun=*/false, background);
}

std::string Tracer::run_torchrun(std::span<const Word> words, int line, const ProcessSpec& process,
                                 bool background) {
  Options options = torchrun_table().parse(words);
  if (lacks_program(words)) {
    refuse(line,
           "torchrun is given no program. If the command goes on in the next line, end this "
           "one with a backslash and nothing after it.");
  }
  return record(words, {process, std::move(options), line}, /*by_torchrun=*/true, background);
}

/// Programs that print a fact about the cluster. A node's name stands in for its address.
std::optional<std::string> Tracer::query(std::span<const Word> words, const ProcessSpec& process) {
  const std::string_view name = base_name(words.front().text);
  const std::string& last = words.back().text;
  if (name == "hostname") return cluster_.nodes[process.node].name + "\n";
  if (name == "which") return last + "\n";
  if (name == "getent") return fmt::format("{0} {0}\n", last);
  if (name == "nvidia-smi" &&
      (has_word(words, "-L") || has_word(words, "--list-gpus") ||
       (has_word(words, "--query-gpu=name") && last.find("noheader") != std::string::npos))) {
    std::string list;
    for (int i = 0; i < visible_gpu_count(process, cluster_); ++i)
      list += fmt::format("GPU {}\n", i);
    return list;
  }
  if (name == "scontrol" && has_word(words, "hostname") && job_ != nullptr) {
    std::string list = with_unset_as_empty(last);
    if (has_unknown(list)) return list;
    if (list.empty() || list.starts_with("hostname"))
      list = job_->batch.env.at("SLURM_JOB_NODELIST");
    try {
      budget_.spend(int64_t{20} * count_hosts(list), words.front().line);
      return fmt::format("{}\n", fmt::join(expand_host_list(list), "\n"));
    } catch (const MisconfigurationError& error) {
      throw Refusal(words.front().line, error.what());
    }
  }
  std::vector<std::string> texts;
  for (const Word& word : words) texts.push_back(word.text);
  return run_filter(texts, unknown("standard input"), budget_, words.front().line);
}

std::string Tracer::record(std::span<const Word> words, Agent run, bool by_torchrun,
                           bool background) {
  const std::string name = program_name(words);
  const bool in_batch_script = !launcher_line_ && !beside_others_;
  const auto [group, is_new] = groups_.emplace(
      std::tuple(stage_, by_torchrun ? "torchrun" : name, earlier_runs_[name]), starts_.size());
  if (is_new) {
    starts_.push_back({.command = {words.begin(), words.end()},
                       .by_torchrun = by_torchrun,
                       .by_launcher = launcher_line_.has_value(),
                       .replaces_shell = in_exec_,
                       .line = launcher_line_.value_or(run.line),
                       .lines = lines_});
  }
  starts_[group->second].runs.push_back(std::move(run));
  if (!background) ++(in_batch_script ? stage_ : earlier_runs_[name]);
  return unknown(name);
}

}  // namespace lockstep::test::launchers
