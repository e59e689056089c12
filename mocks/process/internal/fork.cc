#include "lockstep/mocks/process/internal/fork.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/process/internal/wire.h"

namespace lockstep::test::internal {
namespace {

// A process forks from one thread at a time, which is also the one that opens and closes channels.
std::set<int>& open_channels() {
  static auto* const descriptors = new std::set<int>;  // A static pool may outlive other statics.
  return *descriptors;
}

bool read_exactly(int descriptor, std::string& bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(descriptor, &bytes[done], bytes.size() - done));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

[[noreturn]] void fail_to_start(int error) {
  throw IoError(fmt::format("Cannot start a process: {}.", std::strerror(error)));
}

[[noreturn]] void exit_at_once(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

// An exception must not climb into the parent's frames, of which the child has a copy.
[[noreturn]] void run_child(const std::function<void(Channel&)>& main, int descriptor) noexcept {
  for (const int each : std::exchange(open_channels(), {})) ::close(each);
  const rlimit no_core_file{};
  ::setrlimit(RLIMIT_CORE, &no_core_file);
  // If the child calls exit, the parent's static objects are not its to destroy.
  ::on_exit([](int status, void* /*data*/) { exit_at_once(status); }, nullptr);
  Channel channel(descriptor);
  main(channel);
  exit_at_once(EXIT_SUCCESS);
}

}  // namespace

Channel::Channel(int descriptor) : descriptor_(descriptor) { open_channels().insert(descriptor); }

Channel::~Channel() {
  if (open_channels().erase(descriptor_) > 0) ::close(descriptor_);
}

void Channel::send(std::string_view message) {
  const std::string frame = pack(message.size()).append(message);
  const std::scoped_lock lock(sending_);
  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count < 0) return;
    rest.remove_prefix(count);
  }
}

std::optional<std::string> Channel::receive() {
  std::string bytes(sizeof(size_t), '\0');
  if (!read_exactly(descriptor_, bytes)) return std::nullopt;
  bytes.resize(unpack<size_t>(bytes));
  if (!read_exactly(descriptor_, bytes)) return std::nullopt;
  return bytes;
}

bool Channel::ready() const {
  pollfd entry{.fd = descriptor_, .events = POLLIN};
  return ::poll(&entry, 1, 0) > 0;
}

Fork::Fork(const std::function<void(Channel&)>& main) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_to_start(errno);
  channel_.emplace(ends[0]);
  std::fflush(nullptr);  // Or the child would print what is buffered once more.
  pid_ = ::fork();
  if (pid_ == 0) run_child(main, ends[1]);
  const int error = errno;
  ::close(ends[1]);
  if (pid_ < 0) fail_to_start(error);
}

Fork::~Fork() {
  kill();
  wait();
}

void Fork::kill() const {
  if (!status_) ::kill(pid_, SIGKILL);
}

int Fork::wait() {
  if (!status_) TEMP_FAILURE_RETRY(::waitpid(pid_, &status_.emplace(), 0));
  return *status_;
}

std::string describe_ending(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  const char* name = ::sigabbrev_np(WTERMSIG(status));
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {}", WTERMSIG(status));
}

}  // namespace lockstep::test::internal
