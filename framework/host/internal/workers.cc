#include "lockstep/framework/host/internal/workers.h"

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
  exit_at_once(outcome.failed() ? EXIT_FAILURE : EXIT_SUCCESS);
}

/// When a worker that has ended did so, and how. A death has no time, and so counts as earlier than
/// the broken connections that it causes.
std::pair<std::string, CallOutcome> outcome_of(int rank, const Ending& ending, int file) {
  if (ending.signal != 0) {
    return {"", CallOutcome::of_failure(rank, "It " + ending.describe(/*by_number=*/true) + ".")};
  }
  std::vector<std::string> pieces = pieces_in(file);
  if (pieces.size() != 2) return {"", CallOutcome::of_failure(rank, kWorkerNeverArrived)};
  return {pieces[0], {std::move(pieces[1])}};
}

/// The earliest failure, or else the first worker's result.
CallOutcome wait_for_all(const Spawn& spawn, std::deque<ChildProcess>& workers,
                         const std::vector<Descriptor>& files, Host& host) {
  std::map<size_t, std::pair<std::string, CallOutcome>> outcomes;
  const auto collect = [&] {
    for (size_t i = 0; i < workers.size(); ++i) {
      const std::optional<Ending>& ending = workers[i].poll();
      if (!ending || ending->by_parent || outcomes.contains(i)) continue;
      outcomes[i] = outcome_of(spawn.workers[i].rank, *ending, files[i].get());
    }
    return std::ranges::any_of(outcomes, [](auto& each) { return each.second.second.failed(); });
  };
  // After a failure the others get a moment, in case one of them is its cause.
  watch_together(workers, std::chrono::milliseconds(200), [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (const int signal = host.take_signal()) {
      for (const ChildProcess& worker : workers) worker.send_signal(signal);
    }
    return collect();
  });
  if (!collect()) return std::move(outcomes.at(0).second);
  std::erase_if(outcomes, [](auto& each) { return !each.second.second.failed(); });
  return std::ranges::min_element(outcomes, {}, [](auto& each) { return each.second.first; })
      ->second.second;
}

}  // namespace

Workers::Workers() {
  const char* files = std::getenv(kWorkerFiles);
  if (files == nullptr) return;
  int assignment_file = -1;
  std::istringstream(files) >> assignment_file >> result_file_ >> standard_output_;
  ::unsetenv(kWorkerFiles);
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
    put(result, std::to_string(child.rank));
    for (const auto& [name, value] : child.variables) {
      put(result, name);
      put(result, value);
    }
    const std::array inherited{assignment_file.get(), result, output.get()};
    for (const int each : inherited) options.descriptors[each] = each;
    options.descriptors[STDOUT_FILENO] = nowhere.get();
    workers.emplace_back(
        Command::again({{kWorkerFiles, fmt::to_string(fmt::join(inherited, " "))}}), options);
  }
  for (const int signal : kPassedOn) host.catch_signal(signal, true);
  const auto restore = c10::make_scope_exit([&] {
    for (const int signal : kPassedOn) host.catch_signal(signal, false);
  });
  return history_.emplace_back(wait_for_all(spawn, workers, files, host)).result();
}

}  // namespace lockstep::internal
