// Starts, watches and ends child processes, for the framework, the harness and the command alike.
//
//   ChildProcess child(Command{.arguments = {"scontrol", "requeue", "7"}});
//   if (child.wait().failed()) ...
#pragma once

#include <sys/types.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"

namespace lockstep::internal {

/// This process's environment.
Variables current_variables();
std::optional<std::string> current_variable(const std::string& name);

struct Command {
  /// This program, with the arguments that it was given.
  static Command again(Variables variables);

  std::vector<std::string> arguments;
  Variables variables;  ///< Set on top of this process's environment.
  std::string program;  ///< By default the first argument, which is looked for in PATH.
};

struct ChildOptions {
  bool ends_with_parent = false;   ///< It is killed when the thread that started it is gone.
  bool own_group = false;          ///< Whatever it starts is killed when it ends.
  std::map<int, int> descriptors;  ///< Each one that it gets, to the parent's that it is a copy of.
};

struct Ending {
  int status = 0;
  int signal = 0;          ///< 0 if it exited.
  bool by_parent = false;  ///< It was still running when ChildProcess::end was called.

  bool failed() const { return status != 0 || signal != 0; }
  int shell_status() const { return signal != 0 ? 128 + signal : status; }
  /// "exited with status 3" or "was killed by SIGKILL", or by number "by signal 9 (Killed)".
  std::string describe(bool by_number = false) const;
};

/// The child does not outlive the object, and its id is never used once it has been waited for.
class ChildProcess {
 public:
  // Both throw IoError.
  explicit ChildProcess(const Command& command, const ChildOptions& options = {});
  /// A fork, which exits with what `main` returns and destroys nothing of the parent's.
  explicit ChildProcess(const std::function<int()>& main, const ChildOptions& options = {});
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  pid_t pid() const { return pid_; }
  void send_signal(int signal) const;
  void kill() const;

  /// Blocks until it has ended. Other threads may use the object meanwhile, since this reaps
  /// nothing.
  void await() const { has_ended(/*flags=*/0); }
  /// Nothing while it runs.
  const std::optional<Ending>& poll();
  Ending wait();
  /// Kills it if it still runs, and waits.
  Ending end();

 private:
  bool has_ended(int flags) const;

  pid_t pid_ = 0;
  bool own_group_;
  std::optional<Ending> ending_;
};

/// Calls `tick`, which should wait a moment, until all have ended. Once one has failed, or `tick`
/// has returned true for a failure of another kind, the others have `grace` before they are ended.
void watch_together(std::deque<ChildProcess>& children, std::chrono::milliseconds grace,
                    const std::function<bool()>& tick);

/// Flushes the C streams, and runs no destructor or exit handler.
[[noreturn]] void exit_at_once(int status);

}  // namespace lockstep::internal
