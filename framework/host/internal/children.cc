#include "lockstep/framework/host/internal/children.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"

namespace lockstep::internal {
namespace {

// Names the reading end of a pipe whose writing end only the parent holds.
constexpr const char* kParentPipe = "LOCKSTEP_PARENT_PIPE";
// How long the survivors of a failure get to print their own errors.
constexpr std::chrono::seconds kGrace(1);

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& each : strings) pointers.push_back(const_cast<char*>(each.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

pid_t start(const std::string& program, const std::vector<std::string>& arguments, Variables env,
            const std::vector<int>& inherited = {}, bool silent = false) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      env.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  std::vector<std::string> entries;
  entries.reserve(env.size());
  for (const auto& [name, value] : env) entries.push_back(name + "=" + value);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int each : inherited) posix_spawn_file_actions_adddup2(&actions, each, each);
  if (silent) posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, program.c_str(), &actions, nullptr,
                                 pointers_to(arguments).data(), pointers_to(entries).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw IoError(fmt::format("Cannot start {}: {}.", program, std::strerror(error)));
  return pid;
}

pid_t start_again(Variables variables, const std::vector<int>& inherited, bool silent) {
  std::vector<std::string> arguments;
  std::istringstream command_line(DiskFileSystem().read("/proc/self/cmdline"));
  for (std::string each; std::getline(command_line, each, '\0');) arguments.push_back(each);
  return start(std::filesystem::read_symlink("/proc/self/exe"), arguments, std::move(variables),
               inherited, silent);
}

siginfo_t wait_for(pid_t pid, int flags = 0) {
  siginfo_t ending{};
  while (::waitid(P_PID, pid, &ending, WEXITED | flags) != 0 && errno == EINTR) {
  }
  return ending;
}

class Copies {
 public:
  static Copies& instance() {
    static auto* const copies = new Copies;  // Its threads outlive main.
    return *copies;
  }

  void add(int rank, Variables variables) {
    variables[kParentPipe] = std::to_string(pipe_[0]);
    const std::scoped_lock lock(mutex_);
    const pid_t pid = start_again(std::move(variables), {pipe_[0]}, /*silent=*/false);
    running_.insert(pid);
    std::thread([this, rank, pid] { watch(rank, pid); }).detach();
  }

 private:
  Copies() {
    if (::pipe2(pipe_.data(), O_CLOEXEC) != 0) {
      throw IoError(fmt::format("Cannot create a pipe: {}.", std::strerror(errno)));
    }
    ::on_exit([](int status, void*) { instance().finish(status); }, nullptr);
    // A dead child shows here first as a broken connection. Let its watcher name it before
    // aborting.
    previous_terminate_ = std::set_terminate([] {
      instance().finish(EXIT_FAILURE);
      instance().previous_terminate_();
    });
  }

  void watch(int rank, pid_t pid) {
    // The child stays a zombie until the lock is held, so that its id cannot be reused and killed.
    const siginfo_t ending = wait_for(pid, WNOWAIT);
    std::unique_lock lock(mutex_);
    wait_for(pid);
    running_.erase(pid);
    changed_.notify_all();
    if (ending.si_status == 0 || ending_) return;
    ending_ = failed_ = true;
    fmt::print(stderr, "lockstep: rank {} (process {}) {}; ending the other ranks\n", rank, pid,
               ending.si_code == CLD_EXITED
                   ? fmt::format("exited with status {}", ending.si_status)
                   : fmt::format("was killed by signal {} ({})", ending.si_status,
                                 ::strsignal(ending.si_status)));
    changed_.wait_for(lock, kGrace, [] { return false; });
    kill_all(lock);
    exit_with_failure();
  }

  void finish(int status) {
    if (::getpid() != owner_) return;  // A fork has inherited the exit handler.
    std::unique_lock lock(mutex_);
    if (status == 0) changed_.wait(lock, [this] { return running_.empty() || failed_; });
    changed_.wait_for(lock, kGrace, [this] { return running_.empty(); });
    kill_all(lock);
    if (status == 0 && failed_) exit_with_failure();
  }

  void kill_all(std::unique_lock<std::mutex>& lock) {
    ending_ = true;
    for (const pid_t pid : running_) ::kill(pid, SIGKILL);
    changed_.wait(lock, [this] { return running_.empty(); });
  }

  [[noreturn]] static void exit_with_failure() {
    std::fflush(stdout);
    std::_Exit(EXIT_FAILURE);
  }

  const pid_t owner_ = ::getpid();
  std::array<int, 2> pipe_{};
  std::terminate_handler previous_terminate_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<pid_t> running_;
  bool ending_ = false;
  bool failed_ = false;
};

}  // namespace

void start_copy(int rank, const Variables& variables) { Copies::instance().add(rank, variables); }

pid_t start_silent_copy(const Variables& variables, const std::vector<int>& inherited) {
  return start_again(variables, inherited, /*silent=*/true);
}

void end_with_parent() {
  const char* value = std::getenv(kParentPipe);
  if (value == nullptr) return;
  const int pipe = static_cast<int>(std::strtol(value, nullptr, 10));
  ::unsetenv(kParentPipe);
  ::fcntl(pipe, F_SETFD, FD_CLOEXEC);
  std::thread([pipe, parent = ::getppid()] {
    char byte = 0;
    ssize_t count = 0;
    do {
      count = ::read(pipe, &byte, 1);
    } while (count < 0 && errno == EINTR);
    if (count != 0) return;  // The variable came down through a program that kept no pipe.
    fmt::print(stderr, "lockstep: local rank 0 (process {}) died; ending this rank\n", parent);
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

int run_command(const std::vector<std::string>& arguments) {
  const siginfo_t ending = wait_for(start(arguments.at(0), arguments, {}));
  return ending.si_status + (ending.si_code == CLD_EXITED ? 0 : 128);
}

}  // namespace lockstep::internal
