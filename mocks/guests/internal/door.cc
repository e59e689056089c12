#include "lockstep/mocks/guests/internal/door.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::guests {
namespace {

// An abstract name starts with a null byte.
constexpr socklen_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;

}  // namespace

Door::Door() : socket_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  // Given no name, the kernel chooses one.
  if (::bind(descriptor(), generic, sizeof address.sun_family) != 0 ||
      ::listen(descriptor(), SOMAXCONN) != 0 || ::getsockname(descriptor(), generic, &size) != 0) {
    throw IoError(
        fmt::format("Cannot listen for the command's processes: {}.", std::strerror(errno)));
  }
  name_.assign(&address.sun_path[1], size - kNameOffset);
}

int Door::knock(const std::string& name) {
  lockstep::internal::Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), kNameOffset + length) != 0) {
    throw IoError(fmt::format("Cannot reach the `lockstep simulate` that started this process: {}.",
                              std::strerror(errno)));
  }
  return socket.release();
}

std::optional<Door::Arrival> Door::admit() const {
  lockstep::internal::Descriptor accepted(::accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
  if (accepted.get() < 0 && (errno == EMFILE || errno == ENFILE))
    throw IoError("The command has more processes than `ulimit -n` lets the simulator follow.");
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(accepted.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != ::geteuid())
    return std::nullopt;
  return Arrival{accepted.release(), peer.pid};
}

}  // namespace lockstep::test::guests
