#include "lockstep/scenarios/internal/forked_workers.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {
namespace {

// A message ends in a zero byte. A failure to send shows at the next receive.
void send_message(int socket, const std::string& text) {
  for (std::string_view rest(text.c_str(), text.size() + 1); !rest.empty();) {
    const ssize_t sent = ::send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

std::optional<std::string> receive_message(int socket) {
  std::string text;
  std::array<char, 1 << 14> buffer{};
  while (!text.ends_with('\0')) {
    const ssize_t size = ::read(socket, buffer.data(), buffer.size());
    if (size == 0 || (size < 0 && errno != EINTR)) return std::nullopt;
    text.append(buffer.data(), std::max<ssize_t>(size, 0));
  }
  text.pop_back();
  return text;
}

[[noreturn]] void refuse_start(int error) {
  throw Error(fmt::format("Cannot start a worker process: {}.", std::strerror(error)));
}

}  // namespace

ForkedWorkers::ForkedWorkers(int count, Serve serve) : serve_(std::move(serve)), workers_(count) {}

ForkedWorkers::~ForkedWorkers() {
  for (Worker& worker : workers_) {
    if (worker.pid > 0) stop(worker);
  }
}

void ForkedWorkers::search(int64_t count, const std::function<std::string(int64_t)>& request,
                           const std::function<bool(int64_t, const Reply&)>& wanted) {
  std::map<int64_t, Reply> early;
  for (int64_t sent = 0, shown = 0; shown < count;) {
    for (Worker& worker : workers_) {
      if (worker.task || sent == count) continue;
      if (worker.pid < 0) start(worker);
      send_message(worker.socket, request(sent));
      worker.task = sent++;
    }
    Worker& worker = next_to_reply();
    const int64_t task = *worker.task;
    early.emplace(task, collect(worker));
    while (shown < count && early.contains(shown)) {
      shown = wanted(shown, early.extract(shown).mapped()) ? count : shown + 1;
    }
  }
  for (Worker& worker : workers_) {
    if (worker.task) collect(worker);
  }
}

void ForkedWorkers::start(Worker& worker) {
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0)
    refuse_start(errno);
  std::fflush(nullptr);  // Or both processes would print what is buffered.
  const pid_t pid = ::fork();
  const int error = errno;
  if (pid == 0) {
    ::close(sockets[0]);
    serve_until_closed(sockets[1]);
  }
  ::close(sockets[1]);
  if (pid < 0) {
    ::close(sockets[0]);
    refuse_start(error);
  }
  worker = {pid, sockets[0]};
}

void ForkedWorkers::serve_until_closed(int socket) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setenv("TMPDIR", scratch_.path().c_str(), /*overwrite=*/1);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);  // The caller's output may be a report.
  try {
    while (const auto request = receive_message(socket)) send_message(socket, serve_(*request));
  } catch (...) {
    std::terminate();  // Unwinding any further would run the caller's code a second time.
  }
  ::_exit(0);
}

ForkedWorkers::Worker& ForkedWorkers::next_to_reply() {
  std::vector<pollfd> sockets;
  sockets.reserve(workers_.size());
  for (const Worker& worker : workers_)
    sockets.push_back({worker.task ? worker.socket : -1, POLLIN});
  while (::poll(sockets.data(), sockets.size(), -1) < 0) {
    if (errno != EINTR)
      throw Error(fmt::format("Cannot wait for workers: {}.", std::strerror(errno)));
  }
  return workers_[std::ranges::find_if(sockets, &pollfd::revents) - sockets.begin()];
}

Reply ForkedWorkers::collect(Worker& worker) {
  worker.task.reset();
  if (auto text = receive_message(worker.socket)) return {std::move(*text)};
  const int status = stop(worker);
  return {WIFSIGNALED(status) ? fmt::format("died of a signal ({})", ::strsignal(WTERMSIG(status)))
                              : fmt::format("exited with status {}", WEXITSTATUS(status)),
          /*died=*/true};
}

int ForkedWorkers::stop(Worker& worker) {
  ::kill(worker.pid, SIGKILL);
  ::close(worker.socket);
  int status = 0;
  while (::waitpid(worker.pid, &status, 0) < 0 && errno == EINTR) {
  }
  worker = {};
  return status;
}

}  // namespace lockstep::test::internal
