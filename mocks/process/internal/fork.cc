#include "lockstep/mocks/process/internal/fork.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::Descriptor;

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

std::array<Descriptor, 2> socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw IoError(fmt::format("Cannot start a process: {}.", std::strerror(errno)));
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

[[noreturn]] int run_child(const Fork::Main& main, std::array<Descriptor, 2>& ends) {
  ::close(ends[0].release());
  for (const int each : std::exchange(open_channels(), {})) ::close(each);
  const rlimit no_core_file{};
  ::setrlimit(RLIMIT_CORE, &no_core_file);
  Channel channel(ends[1].release());
  main(channel);
  lockstep::internal::exit_at_once(EXIT_SUCCESS);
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

Fork::Fork(const Main& main, const Options& options) : Fork(main, options, socket_pair()) {}

Fork::Fork(const Main& main, const Options& options, std::array<Descriptor, 2> ends)
    : ChildProcess([&] { return run_child(main, ends); }, options), channel_(ends[0].release()) {}

}  // namespace lockstep::test::internal
