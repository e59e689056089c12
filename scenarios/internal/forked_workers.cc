#include "lockstep/scenarios/internal/forked_workers.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::test::internal {

ForkedWorkers::ForkedWorkers(int count, Serve serve) : serve_(std::move(serve)), workers_(count) {}

void ForkedWorkers::search(int64_t count, const std::function<std::string(int64_t)>& request,
                           const std::function<bool(int64_t, const Reply&)>& wanted) {
  std::map<int64_t, Reply> early;
  for (int64_t sent = 0, shown = 0; shown < count;) {
    for (Worker& worker : workers_) {
      if (worker.task || sent == count) continue;
      if (!worker.process) {
        worker.process =
            std::make_unique<Fork>([this](Channel& owner) { serve_until_closed(owner); });
      }
      worker.process->channel().send(request(sent));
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

void ForkedWorkers::serve_until_closed(Channel& owner) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setenv("TMPDIR", scratch_.path().c_str(), /*overwrite=*/1);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);  // The caller's output may be a report.
  while (const auto request = owner.receive()) owner.send(serve_(*request));
}

ForkedWorkers::Worker& ForkedWorkers::next_to_reply() {
  std::vector<pollfd> sockets;
  sockets.reserve(workers_.size());
  for (const Worker& worker : workers_) {
    sockets.push_back({worker.task ? worker.process->channel().descriptor() : -1, POLLIN});
  }
  while (::poll(sockets.data(), sockets.size(), -1) < 0) {
    if (errno != EINTR)
      throw Error(fmt::format("Cannot wait for workers: {}.", std::strerror(errno)));
  }
  return workers_[std::ranges::find_if(sockets, &pollfd::revents) - sockets.begin()];
}

Reply ForkedWorkers::collect(Worker& worker) {
  worker.task.reset();
  if (auto text = worker.process->channel().receive()) return {std::move(*text)};
  const std::unique_ptr<Fork> dead = std::move(worker.process);
  dead->kill();  // In case it has only closed the channel.
  return {describe_ending(dead->wait()), /*died=*/true};
}

}  // namespace lockstep::test::internal
