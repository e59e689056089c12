#include "lockstep/framework/host/internal/workers.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <sstream>
#include <thread>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/children.h"

namespace lockstep::internal {
namespace {

// Numbers the descriptors of a worker's assignment, its result and the real standard output.
constexpr const char* kWorkerFiles = "LOCKSTEP_WORKER_FILES";
constexpr std::array kPassedOn{SIGUSR1, SIGTERM};

// Messages travel in files that live in memory, as pieces that each begin with their length.
Descriptor memory_file() {
  Descriptor file(::memfd_create("lockstep", MFD_CLOEXEC));
  if (!file.valid())
    throw IoError(fmt::format("Cannot create a file in memory: {}.", std::strerror(errno)));
  return file;
}

std::string path_of(int file) { return fmt::format("/proc/self/fd/{}", file); }

void put(int file, std::string_view piece) {
  DiskFileSystem().append(path_of(file), fmt::format("{:016x}", piece.size()));
  DiskFileSystem().append(path_of(file), piece);
}

std::vector<std::string> pieces_in(int file) {
  constexpr size_t kDigits = 16;
  const std::string bytes = DiskFileSystem().read(path_of(file));
  std::vector<std::string> pieces;
  for (size_t at = 0; at + kDigits <= bytes.size(); at += kDigits + pieces.back().size()) {
    pieces.push_back(
        bytes.substr(at + kDigits, std::stoull(bytes.substr(at, kDigits), nullptr, 16)));
  }
  return pieces;
}

// Its file first holds a worker's variables, and then when and how it ended.
[[noreturn]] void work_and_exit(const Spawn& spawn, const Assignment& assignment, int file,
                                Host& host) {
  CallOutcome outcome;
  try {
    for (const auto& [name, value] : assignment.child.variables) host.set_env(name, value);
    outcome = CallOutcome::of_result(spawn.work(assignment.input));
  } catch (...) {
    outcome = CallOutcome::of_failure(assignment.child.rank, std::current_exception());
  }
  put(file, fmt::format("{:020}", host.now().count()));
  put(file, outcome.encoded);
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(EXIT_SUCCESS);
}

struct Worker {
  int rank = 0;
  Descriptor file = memory_file();
  pid_t pid = 0;  ///< 0 unless it is running.
  std::optional<CallOutcome> outcome;
  /// Empty for a death, which so counts as earlier than the broken connections that it causes.
  std::string ended_at;

  bool running() const { return pid != 0; }
  bool failed() const { return outcome && outcome->failed(); }

  void poll() {
    int status = 0;
    if (!running() || ::waitpid(pid, &status, WNOHANG) == 0) return;
    pid = 0;
    std::vector<std::string> pieces = pieces_in(file.get());
    if (WIFSIGNALED(status)) {
      outcome = CallOutcome::of_failure(
          rank, fmt::format("It was killed by signal {} ({}).", WTERMSIG(status),
                            ::strsignal(WTERMSIG(status))));
    } else if (pieces.size() != 2) {
      outcome = CallOutcome::of_failure(rank, kWorkerNeverArrived);
    } else {
      ended_at = pieces[0];
      outcome = CallOutcome{std::move(pieces[1])};
    }
  }
};

CallOutcome wait_for_all(std::vector<Worker>& workers, Host& host) {
  // After a failure the others get a moment, in case one of them is its cause.
  constexpr std::chrono::milliseconds kGrace(200);
  auto give_up_at = std::chrono::nanoseconds::max();
  while (std::ranges::any_of(workers, &Worker::running) && host.now() < give_up_at) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const int signal = host.take_signal();
    for (Worker& worker : workers) {
      if (signal != 0 && worker.running()) ::kill(worker.pid, signal);
      worker.poll();
      if (worker.failed()) give_up_at = std::min(give_up_at, host.now() + kGrace);
    }
  }
  Worker* speaker = &workers.front();
  for (Worker& worker : workers) {
    if (worker.failed() && (!speaker->failed() || worker.ended_at < speaker->ended_at)) {
      speaker = &worker;
    }
  }
  return std::move(*speaker->outcome);
}

}  // namespace

Workers::Workers() {
  const char* files = std::getenv(kWorkerFiles);
  if (files == nullptr) return;
  int assignment_file = -1;
  std::istringstream(files) >> assignment_file >> result_file_ >> standard_output_;
  ::unsetenv(kWorkerFiles);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::vector<std::string> pieces = pieces_in(Descriptor(assignment_file).get());
  Assignment& assignment = assignment_.emplace(Assignment{.input = std::move(pieces.back())});
  pieces.pop_back();
  for (std::string& piece : pieces) assignment.earlier.push_back({std::move(piece)});

  pieces = pieces_in(result_file_);
  assignment.child.rank = std::stoi(pieces.front());
  for (size_t i = 1; i + 1 < pieces.size(); i += 2)
    assignment.child.variables[pieces[i]] = pieces[i + 1];
  DiskFileSystem().write(path_of(result_file_), "");
}

std::string Workers::spawn(const Spawn& spawn, bool fork, Host& host) {
  if (assignment_ && history_.size() < assignment_->earlier.size()) {
    return history_.emplace_back(std::move(assignment_->earlier[history_.size()])).result();
  }
  std::cout.flush();
  std::fflush(nullptr);
  if (assignment_) {
    ::dup2(standard_output_, STDOUT_FILENO);
    work_and_exit(spawn, *std::exchange(assignment_, std::nullopt), result_file_, host);
  }

  const std::string input = spawn.input();
  const Descriptor assignment_file = memory_file();
  for (const CallOutcome& outcome : history_) put(assignment_file.get(), outcome.encoded);
  put(assignment_file.get(), input);
  const Descriptor output(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3));

  std::vector<Worker> workers(spawn.workers.size());
  const auto clean_up = c10::make_scope_exit([&] {
    for (const Worker& worker : workers) {
      if (worker.pid > 0 && ::kill(worker.pid, SIGKILL) == 0) ::waitpid(worker.pid, nullptr, 0);
    }
    for (const int signal : kPassedOn) host.catch_signal(signal, false);
  });
  for (size_t i = 0; i < workers.size(); ++i) {
    const Child& child = spawn.workers[i];
    const int result = workers[i].file.get();
    workers[i].rank = child.rank;
    if (!fork) {
      put(result, std::to_string(child.rank));
      for (const auto& [name, value] : child.variables) {
        put(result, name);
        put(result, value);
      }
      workers[i].pid = start_silent_copy(
          {{kWorkerFiles, fmt::format("{} {} {}", assignment_file.get(), result, output.get())}},
          {assignment_file.get(), result, output.get()});
      continue;
    }
    const pid_t pid = ::fork();
    if (pid < 0) throw IoError(fmt::format("Cannot fork: {}.", std::strerror(errno)));
    workers[i].pid = pid;
    if (pid > 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    at::set_num_threads(1);  // The parent's thread pool has not come along.
    work_and_exit(spawn, {.input = input, .child = child}, result, host);
  }
  for (const int signal : kPassedOn) host.catch_signal(signal, true);
  return history_.emplace_back(wait_for_all(workers, host)).result();
}

}  // namespace lockstep::internal
