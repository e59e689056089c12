// Follows commands through shells, wrappers and launchers, down to the programs that they start.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/shell/scope.h"
#include "lockstep/job_files/internal/slurm_job.h"
#include "lockstep/job_files/internal/torchrun.h"

namespace lockstep::test::launchers {

/// The runs of one program that are alive together.
struct Start {
  Words command;            ///< Of the first run.
  std::vector<Agent> runs;  ///< Their options are empty unless `by_torchrun`.
  bool by_torchrun = false;
  bool by_launcher = false;     ///< srun or mpirun.
  bool replaces_shell = false;  ///< The batch script runs it by exec.
  int line = 0;                 ///< Of the outermost command.
  /// Where its variables, and the options of srun or mpirun, were written.
  std::map<std::string, int> lines;
};

class Tracer {
 public:
  /// `job` is null outside Slurm.
  Tracer(const Cluster& cluster, const SlurmJob* job) : cluster_(cluster), job_(job) {}

  /// Follows a batch script.
  void run_script(std::string_view script, const ProcessSpec& process);
  /// Follows one of several commands that run side by side, as those of pods do.
  void run_beside_others(const Words& command, const ProcessSpec& process);

  /// The start that is most likely the training, or null if there is none. A launcher's counts
  /// above a plain command, then a larger above a smaller, then a later above an earlier.
  const Start* training() const;

 private:
  /// Each gives what the command would print.
  std::string run(std::span<const Word> words, const ProcessSpec& process, bool background);
  std::string run_shell(std::string_view script, int line, const ProcessSpec& process,
                        bool background);
  std::string run_env(std::span<const Word> words, ProcessSpec process, bool background);
  std::string run_launcher(std::span<const Word> words, const ProcessSpec& process,
                           bool background);
  std::string run_each(std::span<const Word> words, const std::vector<ProcessSpec>& processes,
                       int line);
  std::string run_python(std::span<const Word> words, const ProcessSpec& process, bool background);
  std::string run_torchrun(std::span<const Word> words, int line, const ProcessSpec& process,
                           bool background);
  std::optional<std::string> query(std::span<const Word> words, const ProcessSpec& process);
  std::string record(std::span<const Word> words, Agent run, bool by_torchrun, bool background);

  const Cluster& cluster_;
  const SlurmJob* job_;
  Budget budget_;
  std::vector<Start> starts_;
  /// Runs belong together if they agree in stage, name, and how many of that name came before them
  /// in their own process. The stage advances whenever the batch script waits.
  std::map<std::tuple<int, std::string, int>, size_t> groups_;
  std::map<std::string, int> earlier_runs_;
  std::map<std::string, int> lines_;  ///< For the command that is being followed.
  int stage_ = 0;
  int steps_ = 0;
  int64_t processes_ = 0;
  std::optional<int> launcher_line_;  ///< Set while inside srun or mpirun.
  bool beside_others_ = false;
  bool in_exec_ = false;
};

}  // namespace lockstep::test::launchers
