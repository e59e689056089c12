#include "lockstep/job_files/internal/submissions.h"

#include <algorithm>

#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/shell/shell.h"
#include "lockstep/job_files/internal/slurm_options.h"

namespace lockstep::test::launchers {
namespace {

/// From the file that `words` start with, or else from the command's input.
void read_submitted_script(std::span<const Word> words, const ShellCommand& command,
                           Surroundings& world, Submission& job) {
  const int line = command.words.front().line;
  if (words.empty()) {
    if (is_mark(command.input))
      cannot_tell(line, "The script that is submitted here cannot be known. Check that script.");
    job.script = {std::string(command.input),
                  world.at.document_line > 0 ? world.at.document_line : line};
    job.arguments = {"script"};
    return;
  }
  const Files::File* file = world.files.open(words.front().text, line, world.remarks);
  if (file == nullptr) {
    cannot_tell(line, "This submits {}, which is not beside this file. Check that script.",
                shown(words.front().text));
  }
  job.script = *file;
  for (const Word& word : words) job.arguments.push_back(word.text);
}

/// An srun that names a partition or GPUs makes a job like sbatch's, and is its one step.
std::optional<Submission> own_allocation(std::span<const Word> words, const Submission& outer) {
  const std::string& text = outer.script.text;
  if (text.find("$SLURM_") != std::string::npos || text.find("${SLURM_") != std::string::npos)
    return std::nullopt;
  const Options options = srun_table().parse(words);
  Submission job = outer;
  bool asks = false;
  for (const Option& option : options.all()) {
    const bool place = is_among(option.name, "partition gres gpus gpus-per-node");
    asks |= place;
    if (place ||
        is_among(option.name,
                 "nodes ntasks ntasks-per-node cpus-per-task gpus-per-task nodelist exclusive")) {
      job.sbatch.add(option);
    }
  }
  return asks ? std::optional(std::move(job)) : std::nullopt;
}

std::optional<Submission> read_submission(const ShellCommand& command, const Submission& outer,
                                          Surroundings& world) {
  std::span<const Word> words = command.words;
  while (!words.empty() && unwrap(words)) words = *unwrap(words);
  const std::string_view name = words.empty() ? "" : base_name(words.front().text);
  if (!is_among(name, "sbatch qsub bsub srun")) return std::nullopt;
  const int line = words.front().line;
  world.budget.spend(command.scope->cost() + std::ssize(outer.script.text), line);
  words = words.subspan(1);
  if (name == "srun") return own_allocation(words, outer);

  Submission job{.env = command.scope->environment()};
  if (name == "sbatch") {
    job.sbatch = sbatch_table().parse(words);
  } else {
    job.scheduler = name;
    // qsub's script is its last word, and bsub reads its own from its input.
    const size_t files = name == "qsub" && !words.empty() && is_mark(command.input) ? 1 : 0;
    job.scheduler_options.assign(words.begin(), words.end() - static_cast<int>(files));
    words = words.last(files);
  }
  if (const Option* wrap = job.sbatch.find("wrap")) {
    job.script = {"#!/bin/sh\n" + wrap->values.front(), std::max(wrap->line - 1, 1)};
    job.arguments = {"wrap"};
  } else {
    read_submitted_script(words, command, world, job);
  }
  world.budget.spend(std::ssize(job.script.text), line);
  return job;
}

bool mentions_gpus(const Submission& job) {
  return job.script.text.find("gpu") != std::string::npos || job.sbatch.find("gres") != nullptr ||
         job.sbatch.find("gpus") != nullptr || job.sbatch.find("gpus-per-node") != nullptr;
}

}  // namespace

std::optional<Submission> find_submission(const Submission& outer, Surroundings& world) {
  const std::string& text = outer.script.text;
  const auto mentions = [&](const char* word) { return text.find(word) != std::string::npos; };
  if (!mentions("sbatch") && !mentions("qsub") && !mentions("bsub") && !mentions("srun"))
    return std::nullopt;

  std::optional<Submission> found;
  int count = 0;
  Shell shell(outer.env, "login", world, [&](const ShellCommand& command) {
    const int line = command.words.front().line;
    if (auto job = read_submission(command, outer, world)) {
      if (world.at.condition)
        require_known(outcome_of(*world.at.condition), "What is submitted", line);
      if (++count == 2) {
        world.remarks.warn(
            "unknown_value", line,
            "The script submits several jobs. The first that asks for GPUs is checked.");
      }
      if (!found || (!mentions_gpus(*found) && mentions_gpus(*job))) found = std::move(job);
    }
    return is_silent(base_name(command.words.front().text)) ? ""
                                                            : unknown(command.words.front().text);
  });
  shell.set_arguments(outer.arguments.front(),
                      {outer.arguments.begin() + 1, outer.arguments.end()});
  shell.run(text, outer.script.first_line);
  return found;
}

}  // namespace lockstep::test::launchers
