#include "lockstep/framework/host/internal/copies.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/child_process.h"

namespace lockstep::internal {
namespace {

// Names the reading end of a pipe whose writing end only the parent holds.
constexpr const char* kParentPipe = "LOCKSTEP_PARENT_PIPE";
// How long the survivors of a failure get to print their own errors.
constexpr std::chrono::seconds kGrace(1);

class Copies {
 public:
  static Copies& instance() {
    static auto* const copies = new Copies;  // Its threads outlive main.
    return *copies;
  }

  void add(int rank, Variables variables) {
    variables[kParentPipe] = std::to_string(pipe_[0]);
    const std::scoped_lock lock(mutex_);
    ChildProcess& copy = copies_.emplace_back(Command::again(std::move(variables)),
                                              ChildOptions{.descriptors = {{pipe_[0], pipe_[0]}}});
    ++running_;
    std::thread([this, rank, &copy] { watch(rank, copy); }).detach();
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

  void watch(int rank, ChildProcess& copy) {
    copy.await();
    std::unique_lock lock(mutex_);
    const Ending ending = copy.wait();
    --running_;
    changed_.notify_all();
    if (!ending.failed() || ending_) return;
    ending_ = failed_ = true;
    fmt::print(stderr, "lockstep: rank {} (process {}) {}; ending the other ranks\n", rank,
               copy.pid(), ending.describe(/*by_number=*/true));
    changed_.wait_for(lock, kGrace, [] { return false; });
    kill_all(lock);
    exit_at_once(EXIT_FAILURE);
  }

  void finish(int status) {
    if (::getpid() != owner_) return;  // A fork has inherited the exit handler.
    std::unique_lock lock(mutex_);
    if (status == 0) changed_.wait(lock, [this] { return running_ == 0 || failed_; });
    changed_.wait_for(lock, kGrace, [this] { return running_ == 0; });
    kill_all(lock);
    if (status == 0 && failed_) exit_at_once(EXIT_FAILURE);
  }

  void kill_all(std::unique_lock<std::mutex>& lock) {
    ending_ = true;
    for (const ChildProcess& copy : copies_) copy.kill();
    changed_.wait(lock, [this] { return running_ == 0; });
  }

  const pid_t owner_ = ::getpid();
  std::array<int, 2> pipe_{};
  std::terminate_handler previous_terminate_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<ChildProcess> copies_;
  int running_ = 0;
  bool ending_ = false;
  bool failed_ = false;
};

}  // namespace

void start_copy(int rank, const Variables& variables) { Copies::instance().add(rank, variables); }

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

}  // namespace lockstep::internal
