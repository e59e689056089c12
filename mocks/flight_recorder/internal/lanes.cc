#include "lockstep/mocks/flight_recorder/internal/lanes.h"

#include <algorithm>

namespace lockstep::test::internal::recorder {
namespace {

constexpr size_t kCallsBefore = 12;

std::vector<Place> calls_up_to(const RankView& view, const Place& stop) {
  std::vector<Place> calls;
  for (const auto& [group, member, none] : view.seats) {
    for (const std::span<const Entry> entries : {member->collectives, member->transfers()}) {
      size_t taken = 0;
      for (auto entry = entries.rbegin(); entry != entries.rend() && taken < kCallsBefore;
           ++entry) {
        const Place call{group, member, &*entry};
        if (stop && !call.is_before(stop)) continue;
        calls.push_back(call);
        ++taken;
      }
    }
  }
  std::ranges::stable_sort(calls, {}, [](const Place& call) {
    return std::pair(call.entry->created, call.entry->launch);
  });
  if (calls.size() > kCallsBefore) calls.erase(calls.begin(), calls.end() - kCallsBefore);
  if (stop) calls.push_back(stop);
  return calls;
}

std::string state_in_lane(const ProcessRecord& record, const Place& stop) {
  if (stop) return "waiting";
  if (record.sleeping_for) return "stalled";
  return record.last_seen ? to_string(record.last_seen->state) : "finished";
}

}  // namespace

Timeline draw_last_calls(const Job& job, const Records& records, const std::vector<Place>& stops) {
  Timeline timeline;
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    Lane& lane = timeline.lanes.emplace_back(
        Lane{.rank = rank, .state = state_in_lane(*records[rank], stops[rank])});
    for (const Place& place : calls_up_to(job.ranks[rank], stops[rank])) {
      const CallSummary call = place.summary();
      lane.spans.push_back({.name = std::string(to_string(call.operation)),
                            .arguments = describe_arguments(call),
                            .site = describe_site(call),
                            .group = call.group,
                            .sequence = call.sequence,
                            .completed = place.entry != stops[rank].entry});
    }
  }
  return timeline;
}

}  // namespace lockstep::test::internal::recorder
