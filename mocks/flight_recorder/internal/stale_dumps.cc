#include "lockstep/mocks/flight_recorder/internal/stale_dumps.h"

#include <algorithm>
#include <map>
#include <set>

#include "lockstep/mocks/flight_recorder/internal/job.h"

namespace lockstep::test::internal::recorder {
namespace {

using DumpSet = std::set<const Dump*>;

void set_aside(const DumpSet& old, SortedDumps& sorted) {
  std::erase_if(sorted.current, [&](const Dump* dump) { return old.contains(dump); });
  sorted.stale.insert(sorted.stale.end(), old.begin(), old.end());
}

std::string_view backend_of(const Dump& dump) {
  return dump.tracks.empty() ? std::string_view() : dump.tracks.front().backend;
}

// A pickle and the JSON of the same ring are no cause for a warning.
SortedDumps keep_newest_of_each_ring(std::span<const Dump> dumps) {
  std::map<std::pair<int, std::string_view>, std::vector<const Dump*>> rings;
  for (const Dump& dump : dumps) {
    rings[{dump.rank, backend_of(dump)}].push_back(&dump);
  }
  SortedDumps sorted;
  for (const auto& [ring, copies] : rings) {
    const Dump* best = std::ranges::max(copies, {}, [](const Dump* dump) {
      return std::tuple(dump->newest, dump->has_frames, dump->names_library);
    });
    sorted.current.push_back(best);
    for (const Dump* copy : copies) {
      if (copy->newest < best->newest) sorted.stale.push_back(copy);
    }
  }
  return sorted;
}

size_t listed_size(const Dump& dump) {
  for (const Track& track : dump.tracks) {
    const auto roster = dump.rosters.find(track.name);
    if (track.description == "default_pg" && roster != dump.rosters.end()) {
      return roster->second->ranks.size();
    }
  }
  return 0;
}

// Lockstep's groups are named after the run's port. A rank lists a group as soon as it has made it.
bool is_stranger(const Dump& dump, const Dump& newest) {
  bool expected = false;
  for (const auto& [name, roster] : newest.rosters) {
    if (name.empty()) continue;
    if (dump.rosters.contains(name)) return false;
    expected = expected || std::ranges::binary_search(roster->sorted, dump.rank);
  }
  return expected && dump.rosters.size() > dump.rosters.count("");
}

// Written long before the job's last call, or by a job of another size or with other groups.
DumpSet find_from_other_runs(std::span<const Dump* const> dumps) {
  constexpr std::chrono::minutes kLongBefore(10);
  const Dump& newest = *std::ranges::max(dumps, {}, &Dump::newest);
  const size_t size = listed_size(newest);
  std::map<std::string_view, const Dump*> newest_by_backend;
  for (const Dump* dump : dumps) {
    const Dump*& known = newest_by_backend[backend_of(*dump)];
    if (known == nullptr || known->newest < dump->newest) known = dump;
  }
  DumpSet old;
  for (const Dump* dump : dumps) {
    const size_t own = listed_size(*dump);
    if (dump->written + kLongBefore < std::min(newest.newest, newest.written) ||
        (size != 0 && own != 0 && own != size) ||
        (!dump->tracks.empty() && is_stranger(*dump, *newest_by_backend.at(backend_of(*dump))))) {
      old.insert(dump);
    }
  }
  return old;
}

// The others have got further than they could have without these members.
void find_overtaken(const Communicator& group, DumpSet& old) {
  for (const Member& member : group.members) {
    // A dump of only the unfinished calls tells little of how far its rank has got.
    if (member.reach < group.passed && (member.track != nullptr || member.dump->whole))
      old.insert(member.dump);
  }
}

struct Age {
  /// How long after its last sign of life another member started a call that it has behind it.
  std::chrono::nanoseconds gap{};
  bool ends_alike = true;
};

void measure_ages(const Communicator& group, std::map<const Dump*, Age>& ages) {
  const Member& latest = *std::ranges::max_element(group.members, {}, [](const Member& member) {
    return member.collectives.empty() ? Time::min() : member.dump->newest;
  });
  if (latest.collectives.empty()) return;
  const Entry& oldest = latest.collectives.front();
  for (const Member& member : group.members) {
    if (member.collectives.empty()) continue;
    Age& age = ages[member.dump];
    const Entry& last = member.collectives.back();
    age.ends_alike = age.ends_alike && member.reach == latest.reach &&
                     (last.progress != Progress::kOpen || group.rules() == Rules::kGloo);
    const Entry* same = member.find(oldest.sequence);
    const bool waits_there =
        same != nullptr && (same->progress == Progress::kOpen ||
                            (same->progress == Progress::kEnded && same == &last));
    // A rank that is absent from the others' oldest call may simply not have got there.
    if (!waits_there && member.reach + 1 != oldest.sequence) {
      age.gap = std::max(age.gap, oldest.created - member.dump->newest);
    }
  }
}

}  // namespace

SortedDumps sort_out_stale(std::span<const Dump> dumps) {
  SortedDumps sorted = keep_newest_of_each_ring(dumps);
  set_aside(find_from_other_runs(sorted.current), sorted);

  std::map<const Dump*, Age> ages;
  for (const Job job(sorted.current, {}); const auto& group : job.groups)
    measure_ages(*group, ages);
  // If most dumps seem old, it is likelier that a few clocks are ahead.
  std::chrono::nanoseconds margin = std::chrono::seconds(1);
  const auto is_old = [&](const auto& each) { return each.second.gap > margin; };
  if (2 * std::ranges::count_if(ages, is_old) > std::ssize(ages)) margin = std::chrono::days(1);
  DumpSet old;
  for (const auto& each : ages) {
    if (!is_old(each)) continue;
    if (each.second.ends_alike) {
      sorted.doubtful.push_back(each.first);
    } else {
      old.insert(each.first);
    }
  }
  set_aside(std::exchange(old, {}), sorted);

  for (const Job job(sorted.current, {}); const auto& group : job.groups)
    find_overtaken(*group, old);
  set_aside(old, sorted);
  return sorted;
}

}  // namespace lockstep::test::internal::recorder
