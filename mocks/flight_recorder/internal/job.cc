#include "lockstep/mocks/flight_recorder/internal/job.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "lockstep/framework/internal/text.h"

namespace lockstep::test::internal::recorder {
namespace {

/// A group is its name and its members, since all the parts of a split share one name.
struct Identity {
  std::string_view backend;
  std::string_view name;
  size_t roster_digest = 0;

  auto operator<=>(const Identity&) const = default;
};

struct Sightings {
  const Roster* roster = nullptr;
  std::map<int, std::pair<const Dump*, const Track*>> by_rank;
};

bool is_world(const Track& track) {
  return track.description == "default_pg" || (track.name.empty() && track.id == 0);
}

const Roster* roster_of(const Dump& dump, const Track& track) {
  const auto found = dump.rosters.find(track.name);
  if (found == dump.rosters.end()) return nullptr;
  const auto is_newer = [&](const Track& other) { return other.id > track.id; };
  if (track.name.empty() && std::ranges::any_of(dump.tracks, is_newer)) return nullptr;
  return found->second;
}

// Gloo may list a subgroup as 0, 1, ... whoever its members are. Some rank is then not in its own.
std::set<Identity> find_false_rosters(std::span<const Dump* const> dumps) {
  std::set<Identity> names;
  for (const Dump* dump : dumps) {
    for (const Track& track : dump->tracks) {
      const Roster* roster = roster_of(*dump, track);
      if (roster != nullptr && !std::ranges::binary_search(roster->sorted, dump->rank)) {
        names.insert({track.backend, track.name});
      }
    }
  }
  return names;
}

const Dump* dump_for(const RankView& rank, const std::string& backend) {
  const Dump* empty = nullptr;
  for (const Dump* dump : rank.dumps) {
    if (std::ranges::count(dump->tracks, backend, &Track::backend) > 0) return dump;
    if (dump->tracks.empty() &&
        (rank.dumps.size() == 1 || dump->names_library == (backend != "gloo"))) {
      empty = dump;
    }
  }
  return empty;
}

// The entries of a group that is seldom used drop out of the ring, and leave only its status. That
// goes by a number which nothing else in the dump ties to a name.
int64_t bound_on_reach(const Dump& dump, const Communicator& group) {
  if (dump.last_enqueued.empty()) return dump.whole ? 0 : Member::kUnknown;
  int64_t bound = 0;
  for (const auto& [id, last] : dump.last_enqueued) {
    if (std::ranges::count(dump.tracks, id, &Track::id) > 0) continue;
    if (group.is_world && id == 0) return last;
    bound = std::max(bound, last);
  }
  return bound;
}

Member make_member(int rank, const RankView& view, const Communicator& group,
                   const Sightings& seen) {
  Member member{.rank = rank};
  if (const auto found = seen.by_rank.find(rank); found != seen.by_rank.end()) {
    std::tie(member.dump, member.track) = found->second;
    member.collectives = member.track->collectives;
    if (!member.collectives.empty()) {
      member.reach = member.collectives.back().sequence;
    } else if (!member.track->transfers.empty()) {
      member.reach = member.track->transfers.back().sequence;  // It repeats the last one's number.
    }
  } else if (member.dump = dump_for(view, group.backend); member.dump != nullptr) {
    member.reach = bound_on_reach(*member.dump, group);
  }
  return member;
}

// No rank can complete such a call before all have started it.
bool needs_all(const Call& call) {
  return call.elements > 0
             ? call.operation == Operation::kAllReduce || call.operation == Operation::kAllGather ||
                   call.operation == Operation::kReduceScatter
             : call.operation == Operation::kBarrier;
}

void note_progress(const Member& member, Communicator& group) {
  group.least_reach = std::min(group.least_reach, member.reach);
  if (member.collectives.empty()) return;
  group.furthest_reach = std::max(group.furthest_reach, member.reach);
  const auto last =
      std::find_if(member.collectives.rbegin(), member.collectives.rend(), [](const Entry& entry) {
        return entry.progress == Progress::kCompleted && needs_all(*entry.call);
      });
  if (last != member.collectives.rend()) group.passed = std::max(group.passed, last->sequence);
}

// Reports do not name group 0, so only a group of all ranks may be that.
void number_groups(std::vector<std::unique_ptr<Communicator>>& groups, size_t world_size) {
  const auto has_all = [&](const auto& group) { return group->members.size() == world_size; };
  std::ranges::stable_sort(groups, {}, [&](const auto& group) {
    return std::tuple(!has_all(group), group->rules() == Rules::kGloo, !group->is_world);
  });
  std::set<int> taken = {0};
  for (const auto& group : groups) {
    const int own = lockstep::internal::parse_integer(group->name).value_or(0);
    if (group == groups.front() && has_all(group) && (group->is_world || own == 0)) continue;
    group->number = own > 0 && taken.insert(own).second ? own : -1;
  }
  int next = 0;
  for (const auto& group : groups) {
    for (; group->number < 0; ++next) {
      if (!taken.contains(next)) group->number = next;
    }
  }
  std::ranges::sort(groups, {}, &Communicator::number);
}

// Where no roster has all the ranks, an all-gather among them still shows how many they are.
size_t size_by_gathering(const Dump& dump) {
  for (const Track& track : dump.tracks) {
    if (!is_world(track)) continue;
    for (const Entry& entry : track.collectives) {
      const Call& call = *entry.call;
      if (call.operation == Operation::kAllGather && call.parts.empty() && call.elements > 0 &&
          call.elements_received / call.elements < kMostRanks) {
        return call.elements_received / call.elements;
      }
    }
  }
  return 0;
}

// Clocks differ between machines, so the lag counts only as far as it has grown since `base`.
void cut_off_latecomers(Communicator& group, std::vector<RankView>& ranks) {
  int64_t base = 0;
  for (const Member& member : group.members) {
    if (!member.collectives.empty()) base = std::max(base, member.collectives.front().sequence);
  }
  const Member* first = nullptr;
  const int64_t last = group.least_reach;
  for (const Member& member : group.members) {
    if (member.find(base) == nullptr || member.find(last) == nullptr) continue;
    const auto taken = [&](const Member& each) {
      return each.find(last)->created - each.find(base)->created;
    };
    if (first == nullptr || taken(member) < taken(*first)) first = &member;
  }
  if (first == nullptr) return;
  for (Member& member : group.members) {
    if (member.find(base) == nullptr) continue;
    const auto offset = member.find(base)->created - first->find(base)->created;
    for (int64_t sequence = last; sequence > base; --sequence) {
      const Entry* early = first->find(sequence);
      const Entry* late = member.find(sequence);
      if (early == nullptr || late == nullptr || early->progress == Progress::kCompleted) break;
      const auto lag = late->created - early->created - std::max(offset, offset.zero());
      if (lag <= early->call->timeout) break;
      ranks[member.rank].late_by = lag;
      member.collectives = {member.collectives.data(), late};
      member.reach = sequence - 1;
      group.least_reach = std::min(group.least_reach, member.reach);
    }
  }
}

}  // namespace

const Entry* Member::find(int64_t sequence) const {
  const auto found = std::ranges::lower_bound(collectives, sequence, {}, &Entry::sequence);
  return found != collectives.end() && found->sequence == sequence ? &*found : nullptr;
}

std::span<const Entry> Member::transfers() const {
  return track != nullptr ? std::span(track->transfers) : std::span<const Entry>();
}

bool Place::is_before(const Place& other) const {
  return member->dump == other.member->dump ? entry->launch < other.entry->launch
                                            : entry->created < other.entry->created;
}

const Member* Place::peer() const {
  const int index = entry->call->peer;
  const bool known =
      (group->listed || group->is_world) && index >= 0 && index < std::ssize(group->members);
  return known ? &group->members[index] : nullptr;
}

CallSummary Place::summary() const {
  const Call& call = *entry->call;
  const Member* other = peer();
  return {.operation = call.operation,
          .group = group->number,
          .sequence = is_transfer(call.operation) ? 0 : entry->sequence,
          .site = {call.file, call.line},
          .dtype = call.dtype,
          .shape = {call.shape.begin(), call.shape.end()},
          .device = group->rules() == Rules::kNccl ? c10::kCUDA : c10::kCPU,
          .root = other != nullptr ? other->rank : call.peer};
}

Place RankView::last_call() const {
  Place last;
  for (Place seat : seats) {
    for (const std::span<const Entry> entries :
         {seat.member->collectives, seat.member->transfers()}) {
      if (entries.empty()) continue;
      seat.entry = &entries.back();
      if (!last || last.is_before(seat)) last = seat;
    }
  }
  return last;
}

Job::Job(std::span<const Dump* const> dumps, std::span<const Dump* const> stale) {
  size_t size = 0;
  size_t longest_roster = 0;
  for (const Dump* dump : dumps) {
    size = std::max<size_t>(size, dump->rank + 1);
    for (const auto& [name, roster] : dump->rosters) {
      size = std::max<size_t>(size, roster->sorted.back() + 1);
      longest_roster = std::max(longest_roster, roster->ranks.size());
    }
  }
  if (longest_roster < size && !dumps.empty()) {
    longest_roster = size_by_gathering(*dumps.front());
    size = std::max(size, longest_roster);
  }
  const bool size_is_listed = longest_roster == size;
  for (const Dump* dump : stale) {
    if (!size_is_listed) size = std::max<size_t>(size, dump->rank + 1);
  }
  ranks.resize(size);
  for (const Dump* dump : dumps) ranks[dump->rank].dumps.push_back(dump);
  for (const Dump* dump : stale) {
    if (std::cmp_less(dump->rank, size))
      ranks[dump->rank].is_stale = ranks[dump->rank].dumps.empty();
  }

  const std::set<Identity> false_rosters = find_false_rosters(dumps);
  std::map<Identity, Sightings> seen;
  for (const Dump* dump : dumps) {
    for (const Track& track : dump->tracks) {
      Identity identity{track.backend, track.name};
      const Roster* roster =
          is_world(track) || false_rosters.contains(identity) ? nullptr : roster_of(*dump, track);
      if (roster != nullptr) {
        identity.roster_digest = roster->digest;
      } else if (track.name.empty() && !is_world(track)) {
        ranks_with_unplaced_calls.push_back(dump->rank);
        continue;
      }
      Sightings& sightings = seen[identity];
      sightings.roster = roster;
      sightings.by_rank[dump->rank] = {dump, &track};
    }
  }

  const auto left_none = [](const RankView& rank) { return rank.dumps.empty(); };
  const bool any_left_none = std::ranges::any_of(ranks, left_none);
  for (const auto& [identity, sightings] : seen) {
    const Track& track = *sightings.by_rank.begin()->second.second;
    Communicator& group = *groups.emplace_back(std::make_unique<Communicator>(
        Communicator{.backend = track.backend,
                     .name = track.name,
                     .description = track.description,
                     .listed = is_world(track) ? size_is_listed : sightings.roster != nullptr,
                     .is_world = is_world(track)}));
    const auto add = [&](int rank) {
      group.members.push_back(make_member(rank, ranks[rank], group, sightings));
    };
    if (group.is_world) {
      for (int rank = 0; rank < std::ssize(ranks); ++rank) add(rank);
    } else if (group.listed) {
      for (const int rank : sightings.roster->ranks) add(rank);
    } else {
      for (const auto& [rank, track_of_rank] : sightings.by_rank) add(rank);
      group.lacks_member = any_left_none;
    }
    for (const Member& member : group.members) {
      note_progress(member, group);
      group.lacks_member = group.lacks_member || left_none(ranks[member.rank]);
      if (member.track != nullptr) ranks[member.rank].seats.push_back({&group, &member});
    }
  }
  number_groups(groups, size);
}

void Job::leave_out_late_calls() {
  for (const auto& group : groups) cut_off_latecomers(*group, ranks);
}

}  // namespace lockstep::test::internal::recorder
