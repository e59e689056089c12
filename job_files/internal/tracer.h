// Follows commands through shells, wrappers and launchers, down to the programs that they start.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/job_files/internal/allocation.h"
#include "lockstep/job_files/internal/programs.h"
#include "lockstep/job_files/internal/shell/shell.h"
#include "lockstep/job_files/internal/torchrun.h"

namespace lockstep::test::launchers {

/// What stands around a command.
struct Context {
  /// Where its variables, and the options of srun or mpirun, were written.
  std::map<std::string, int> lines;
  /// Where a variable of the rendezvous was set, and not exported.
  std::map<std::string, int> unexported;
  std::vector<std::string> launchers;  ///< The outermost first.
  std::optional<int> launcher_line;    ///< Set inside srun, mpirun and their kin.
  bool background = false;
  bool replaces_shell = false;  ///< The batch script runs it by exec.
};

/// The runs of one program that are alive together.
struct Start {
  Words command;            ///< Of the first run.
  std::vector<Agent> runs;  ///< Their options are empty unless `by_agents`.
  bool by_agents = false;   ///< torchrun, or another launcher that starts a node's workers.
  Context context;          ///< Of the first run.
  int line = 0;             ///< Of the outermost command.
  int tasks = 0;            ///< How often the script's command is run.
  /// How many of the runs come from the script's first such command.
  size_t first_runs = 0;
  int origin = 0;
  /// A rank among the arguments, such as "--rank 0", while it is the same in all runs.
  std::optional<std::string> same_rank;
  std::optional<int> condition;  ///< On which it depends whether it starts.
  std::string doubt;             ///< Why its failure would not be certain.
  std::string unseen;            ///< Why it cannot be known what the command starts.

  bool by_launcher() const { return context.launcher_line.has_value(); }
};

class Tracer {
 public:
  Tracer(const Allocation& allocation, Surroundings& world)
      : allocation_(allocation), world_(world) {}

  /// Follows a batch script. `arguments` are $0, $1 and on.
  void run_script(const Files::File& script, const std::vector<std::string>& arguments);
  /// Follows one of several commands that run side by side, as those of pods do.
  void run_beside_others(const Words& command, const ProcessSpec& process);

  const std::vector<Start>& starts() const { return starts_; }

 private:
  using Command = std::span<const Word>;

  /// Each gives what the command would print.
  std::string run(Command words, const ProcessSpec& process);
  std::string run_shell(const Files::File& script, std::vector<std::string> arguments,
                        const ProcessSpec& process);
  std::string run_from_shell(const ShellCommand& command, const ProcessSpec& shell);
  std::string run_interpreter(Command words, const ProcessSpec& process);
  std::string run_env(Command words, ProcessSpec process);
  std::string run_other(Command words, const ProcessSpec& process);
  /// `doubt` says why a failure of the command would not be certain.
  std::string run_in_doubt(Command words, const ProcessSpec& process, std::string doubt);
  /// Nothing if the first word names no shell script that can be read.
  std::optional<std::string> run_file(Command words, const ProcessSpec& process, bool by_shell);
  /// Files that a program is given may be changed by it.
  void spoil_files(Command words);

  std::string run_launcher(const LauncherCall& call, const ProcessSpec& process);
  std::string run_srun(const LauncherCall& call, const ProcessSpec& process);
  std::string run_mpirun(const LauncherCall& call, const ProcessSpec& process);
  std::string run_remotely(const LauncherCall& call, const ProcessSpec& process);
  std::string run_agents(const LauncherCall& call, const ProcessSpec& process);
  /// Takes a launcher's options from the front of `words`, and refuses if no program is left.
  Options take_options(const LauncherCall& call, const OptionTable& table, Command& words);
  std::string run_each(Command words, const std::vector<ProcessSpec>& processes, int line);

  Start& record(Command words, std::vector<Agent> runs, bool by_agents);
  std::string record_program(Command words, const ProcessSpec& process,
                             const std::string& unseen = "");
  bool in_batch_script() const { return !context_.launcher_line && !beside_others_; }

  const Allocation& allocation_;
  Surroundings& world_;
  Context context_;
  std::string_view input_;  ///< Of the command that is being followed.
  std::vector<Start> starts_;
  /// Runs belong together if they agree in stage, name, and how many of that name came before them
  /// in their own process. The stage advances whenever the batch script waits.
  std::map<std::tuple<int, std::string, int>, size_t> groups_;
  std::map<std::string, int> earlier_runs_;
  int stage_ = 0;
  int origin_ = 0;  ///< Counts the batch script's commands.
  int steps_ = 0;
  int64_t processes_ = 0;
  bool beside_others_ = false;
};

}  // namespace lockstep::test::launchers
