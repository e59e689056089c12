#include "lockstep/mocks/internal/judge/launch_order.h"

#include <algorithm>
#include <deque>

namespace lockstep::test::internal {

void LaunchOrder::note_start(const ProcessRecord& process,
                             const std::shared_ptr<Request>& request) {
  Queue& queue = queues_[process.index][request->physical_gpu];
  queue.process = &process;
  queue.entries.emplace_hint(queue.entries.end(), request->id, Entry{request->launch});
}

std::optional<Crossing> LaunchOrder::note_match(const Requests& requests,
                                                std::span<ProcessRecord* const> members) {
  const auto meeting = std::make_shared<Meeting>();
  meeting->reserve(requests.size());
  for (const auto& request : requests) {
    Queue& queue = queues_.at(members[request->rank]->index).at(request->physical_gpu);
    queue.entries.at(request->id).meeting = meeting;
    queue.last_met = std::max(queue.last_met, request->id);
    meeting->emplace_back(&queue, request);
  }
  return retire(meeting) ? std::nullopt : find_circle(*meeting);
}

// Calls that are first in every queue can be in no circle, and make way for the next.
bool LaunchOrder::retire(std::shared_ptr<const Meeting> first) {
  const auto is_first = [](const Meeting::value_type& call) {
    const auto& [queue, request] = call;
    return queue->entries.contains(request->id) &&
           queue->entries.begin()->second.launch == request->launch;
  };
  bool retired = false;
  for (std::vector open{std::move(first)}; !open.empty();) {
    const auto meeting = std::move(open.back());
    open.pop_back();
    if (!std::ranges::all_of(*meeting, is_first)) continue;
    retired = true;
    for (const auto& [queue, request] : *meeting) {
      auto& entries = queue->entries;
      entries.erase(request->id);
      if (entries.empty() || entries.begin()->second.launch == request->launch) continue;
      for (const auto& [id, entry] : entries) {
        if (entry.launch != entries.begin()->second.launch) break;
        if (entry.meeting) open.push_back(entry.meeting);
      }
    }
  }
  return retired;
}

// Breadth first, from each call to those that the same process started later.
std::optional<Crossing> LaunchOrder::find_circle(const Meeting& start) {
  struct Step {
    const Meeting* from;
    const Queue* queue;
    const Request* earlier;
    int64_t later;
  };
  std::map<const Meeting*, Step> reached;
  for (std::deque open{&start}; !open.empty() && !reached.contains(&start); open.pop_front()) {
    for (const auto& [queue, request] : *open.front()) {
      for (auto next = queue->entries.upper_bound(request->id);
           next != queue->entries.end() && next->first <= queue->last_met; ++next) {
        const auto& [launch, meeting] = next->second;
        if (!meeting || launch == request->launch) continue;
        if (reached
                .try_emplace(meeting.get(), Step{open.front(), queue, request.get(), next->first})
                .second) {
          open.push_back(meeting.get());
        }
      }
    }
  }
  if (!reached.contains(&start)) return std::nullopt;

  Crossing crossing;
  const Meeting* meeting = &start;
  do {
    const Step& step = reached.at(meeting);
    const auto later = std::ranges::find_if(*meeting, [&](const auto& call) {
      return call.first == step.queue && call.second->id == step.later;
    });
    crossing.push_back({step.queue->process, step.earlier->summary, later->second->summary});
    meeting = step.from;
  } while (meeting != &start);
  return crossing;
}

}  // namespace lockstep::test::internal
