#include "lockstep/framework/host/internal/spawned_calls.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <sstream>
#include <thread>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/wire.h"

namespace lockstep::internal {
namespace {

// The descriptors of the call, the worker's result and the real standard output, and its position.
constexpr const char* kWorkerFiles = "LOCKSTEP_WORKER_FILES";
constexpr std::array kPassedOn{SIGUSR1, SIGTERM};

// Messages travel in files that live in memory.
Descriptor memory_file() {
  Descriptor file(::memfd_create("lockstep", MFD_CLOEXEC));
  if (!file.valid())
    throw IoError(fmt::format("Cannot create a file in memory: {}.", std::strerror(errno)));
  return file;
}

std::string path_of(int file) { return fmt::format("/proc/self/fd/{}", file); }

struct Result {
  /// 0 for a death, which so counts as earlier than the broken connections that it causes.
  std::chrono::nanoseconds time{};
  CallOutcome outcome;
};

[[noreturn]] void work_and_exit(const Spawn& spawn, const Assignment& assignment, int file,
                                Host& host) {
  CallOutcome outcome;
  try {
    for (const auto& [name, value] : assignment.child.variables) host.set_env(name, value);
    outcome = CallOutcome::of_result(spawn.work(assignment.input));
  } catch (...) {
    outcome = CallOutcome::of_failure(assignment.child.rank, std::current_exception());
  }
  DiskFileSystem().write(path_of(file), pack(Result{host.now(), outcome}));
  std::cout.flush();
  exit_at_once(outcome.failed() ? EXIT_FAILURE : EXIT_SUCCESS);
}

Result result_of(int rank, const Ending& ending, int file) {
  const std::string bytes = DiskFileSystem().read(path_of(file));
  if (ending.signal == 0 && !bytes.empty()) return unpack<Result>(bytes);
  const std::string death = "It " + ending.describe(/*by_number=*/true) + ".";
  return {{}, CallOutcome::of_failure(rank, ending.signal != 0 ? death : kWorkerNeverArrived)};
}

/// The earliest failure, or else the first worker's result.
CallOutcome wait_for_all(const Spawn& spawn, std::deque<ChildProcess>& workers,
                         const std::vector<Descriptor>& files, Host& host) {
  std::map<size_t, Result> results;
  const auto succeeded = [](const auto& each) { return !each.second.outcome.failed(); };
  const auto collect = [&] {
    for (size_t i = 0; i < workers.size(); ++i) {
      const std::optional<Ending>& ending = workers[i].poll();
      if (!ending || ending->by_parent || results.contains(i)) continue;
      results[i] = result_of(spawn.workers[i].rank, *ending, files[i].get());
    }
    return !std::ranges::all_of(results, succeeded);
  };
  // After a failure the others get a moment, in case one of them is its cause.
  watch_together(workers, std::chrono::milliseconds(200), [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (const int signal = host.take_signal()) {
      for (const ChildProcess& worker : workers) worker.send_signal(signal);
    }
    return collect();
  });
  if (!collect()) return std::move(results.at(0).outcome);
  std::erase_if(results, succeeded);
  return std::ranges::min(results | std::views::values, {}, &Result::time).outcome;
}

}  // namespace

SpawnedCalls::SpawnedCalls() {
  const char* files = std::getenv(kWorkerFiles);
  if (files == nullptr) return;
  int call_file = -1;
  size_t position = 0;
  std::istringstream(files) >> call_file >> result_file_ >> standard_output_ >> position;
  ::unsetenv(kWorkerFiles);
  const std::string call = DiskFileSystem().read(path_of(Descriptor(call_file).get()));
  auto [earlier, input, children] =
      unpack<std::tuple<std::vector<CallOutcome>, std::string, std::vector<Child>>>(call);
  assignment_ = {std::move(earlier), std::move(input), children.at(position)};
}

std::string SpawnedCalls::spawn(const Spawn& spawn, bool fork, Host& host) {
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
  const Descriptor call_file = memory_file();
  if (!fork) DiskFileSystem().write(path_of(call_file.get()), pack(history_, input, spawn.workers));
  const Descriptor output(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3));
  const Descriptor nowhere(::open("/dev/null", O_WRONLY | O_CLOEXEC));

  std::vector<Descriptor> files;
  std::deque<ChildProcess> workers;
  for (const Child& child : spawn.workers) {
    const int result = files.emplace_back(memory_file()).get();
    ChildOptions options{.ends_with_parent = true};
    if (fork) {
      const auto work = [&]() -> int {
        at::set_num_threads(1);  // The parent's thread pool has not come along.
        work_and_exit(spawn, {.input = input, .child = child}, result, host);
      };
      workers.emplace_back(work, options);
      continue;
    }
    const std::array inherited{call_file.get(), result, output.get()};
    for (const int each : inherited) options.descriptors[each] = each;
    options.descriptors[STDOUT_FILENO] = nowhere.get();
    const std::string numbers = fmt::format("{} {}", fmt::join(inherited, " "), workers.size());
    workers.emplace_back(Command::again({{kWorkerFiles, numbers}}), options);
  }
  for (const int signal : kPassedOn) host.catch_signal(signal, true);
  const auto restore = c10::make_scope_exit([&] {
    for (const int signal : kPassedOn) host.catch_signal(signal, false);
  });
  return history_.emplace_back(wait_for_all(spawn, workers, files, host)).result();
}

}  // namespace lockstep::internal
