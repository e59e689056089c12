#include "lockstep/scenarios/internal/forked_workers.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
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
        // The caller's output may be a report.
        worker.process =
            std::make_unique<Fork>([this](Channel& owner) { serve_until_closed(owner); },
                                   Fork::Options{.ends_with_parent = true,
                                                 .descriptors = {{STDOUT_FILENO, STDERR_FILENO}}});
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
  ::setenv("TMPDIR", scratch_.path().c_str(), /*overwrite=*/1);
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
  return {std::exchange(worker.process, nullptr)->end().describe(), /*died=*/true};
}

}  // namespace lockstep::test::internal
