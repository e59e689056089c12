#include "lockstep/framework/host/internal/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"

namespace lockstep::internal {
namespace {

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& each : strings) pointers.push_back(const_cast<char*>(each.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs in the child, and makes only system calls.
void apply(const ChildOptions& options, pid_t parent) {
  if (options.own_group) ::setpgid(0, 0);
  if (options.ends_with_parent) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (options.ends_with_parent && ::getppid() != parent) ::_exit(EXIT_FAILURE);
  for (const auto& [own, original] : options.descriptors) {
    own == original ? ::fcntl(own, F_SETFD, 0) : ::dup2(original, own);
  }
}

// posix_spawn cannot tie a child to its parent, and fork would copy the mappings of a GPU job.
// Until exec the child shares this process's memory, so none of its handlers may run there.
pid_t execute(const char* program, char* const* arguments, char* const* variables,
              const ChildOptions& options, volatile int& error) {
  const pid_t parent = ::getpid();
  sigset_t all;
  sigset_t usual;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &usual);
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions): see above.
  if (pid == 0) {
    for (int signal = 1; signal < NSIG; ++signal) {
      if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
    }
    apply(options, parent);
    ::sigprocmask(SIG_SETMASK, &usual, nullptr);
    ::execvpe(program, arguments, variables);
    error = errno;
    ::_exit(EXIT_FAILURE);
  }
  if (pid < 0) error = errno;
  ::pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  return pid;
}

// An exception must not climb into the parent's frames, of which the child has a copy.
[[noreturn]] void run_fork(const std::function<int()>& main) noexcept {
  ::on_exit([](int status, void* /*data*/) { exit_at_once(status); }, nullptr);
  exit_at_once(main());
}

}  // namespace

Variables current_variables() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      variables.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  return variables;
}

std::optional<std::string> current_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

Command Command::again(Variables variables) {
  Command command{.variables = std::move(variables),
                  .program = std::filesystem::read_symlink("/proc/self/exe")};
  std::istringstream line(DiskFileSystem().read("/proc/self/cmdline"));
  for (std::string each; std::getline(line, each, '\0');) command.arguments.push_back(each);
  return command;
}

std::string Ending::describe(bool by_number) const {
  if (signal == 0) return fmt::format("exited with status {}", status);
  const char* name = by_number ? nullptr : ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {} ({})", signal, ::strsignal(signal));
}

ChildProcess::ChildProcess(const Command& command, const ChildOptions& options)
    : own_group_(options.own_group) {
  Variables variables = command.variables;
  variables.merge(current_variables());
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.push_back(name + "=" + value);
  const std::string& program = command.program.empty() ? command.arguments.at(0) : command.program;
  int error = 0;
  pid_ = execute(program.c_str(), pointers_to(command.arguments).data(),
                 pointers_to(entries).data(), options, error);
  if (error == 0) return;
  if (pid_ > 0) wait();
  throw IoError(fmt::format("Cannot start {}: {}.", program, std::strerror(error)));
}

ChildProcess::ChildProcess(const std::function<int()>& main, const ChildOptions& options)
    : own_group_(options.own_group) {
  std::fflush(nullptr);  // Or the child would print what is buffered once more.
  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) throw IoError(fmt::format("Cannot start a process: {}.", std::strerror(errno)));
  if (pid_ > 0) return;
  apply(options, parent);
  run_fork(main);
}

void ChildProcess::send_signal(int signal) const {
  if (!ending_) ::kill(pid_, signal);
}

void ChildProcess::kill() const { send_signal(SIGKILL); }

bool ChildProcess::has_ended(int flags) const {
  siginfo_t info{};
  return TEMP_FAILURE_RETRY(::waitid(P_PID, pid_, &info, WEXITED | WNOWAIT | flags)) != 0 ||
         info.si_pid != 0;
}

const std::optional<Ending>& ChildProcess::poll() {
  if (!ending_ && has_ended(WNOHANG)) wait();
  return ending_;
}

Ending ChildProcess::wait() {
  if (ending_) return *ending_;
  await();
  if (own_group_) ::killpg(pid_, SIGKILL);  // The id cannot be reused before it is reaped.
  int status = 0;
  ::waitpid(pid_, &status, 0);
  return ending_.emplace(WIFSIGNALED(status) ? Ending{.signal = WTERMSIG(status)}
                                             : Ending{.status = WEXITSTATUS(status)});
}

Ending ChildProcess::end() {
  if (poll()) return *ending_;
  kill();
  wait();
  ending_->by_parent = ending_->signal == SIGKILL;
  return *ending_;
}

void watch_together(std::deque<ChildProcess>& children, std::chrono::milliseconds grace,
                    const std::function<bool()>& tick) {
  using Clock = std::chrono::steady_clock;
  auto deadline = Clock::time_point::max();
  for (bool running = true; running && Clock::now() < deadline;) {
    bool failed = tick();
    running = false;
    for (ChildProcess& child : children) {
      const std::optional<Ending>& ending = child.poll();
      running |= !ending;
      failed |= ending && ending->failed();
    }
    if (failed) deadline = std::min(deadline, Clock::now() + grace);
  }
  for (ChildProcess& child : children) child.end();
}

void exit_at_once(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace lockstep::internal
