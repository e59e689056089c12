#include "lockstep/mocks/flight_recorder/internal/waits.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

namespace lockstep::test::internal::recorder {
namespace {

void keep_earlier(Place& earliest, const Place& place) {
  if (!earliest || place.is_before(earliest)) earliest = place;
}

bool is_open(const Entry& entry) { return entry.progress == Progress::kOpen; }

}  // namespace

/// The partners that keep a call from running.
struct Waits::Blockers {
  std::vector<int> absent;
  std::vector<int> silent;
  /// Those that wait in another call, each with its own part in this one if it has started that.
  std::vector<std::pair<int, Place>> busy;
  bool overtaken =
      false;  ///< A partner has gone on to a later call, so this one may have succeeded.

  Root::Kind kind() const {
    if (!absent.empty()) return Root::Kind::kAbsent;
    if (!busy.empty()) return Root::Kind::kCircle;
    return silent.empty() ? Root::Kind::kAllJoined : Root::Kind::kSilent;
  }
};

Waits::Waits(const Job& job) : job_(job), heads_(job.ranks.size()), forsaken_(job.ranks.size()) {
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) look_at(job.ranks[rank], rank);
}

// Gloo retires a call that has failed like any other, and one that has succeeded a moment late. So
// its calls count as unfinished only for want of a partner.
void Waits::look_at(const RankView& view, int rank) {
  Place& head = heads_[rank];
  for (const auto& [group, member, none] : view.seats) {
    for (const Entry& entry : member->collectives) {
      // A rank that fails dumps at once, with calls under way that the others then complete.
      const bool left_behind =
          entry.sequence <= group->passed && member->reach < group->furthest_reach;
      if (entry.progress == Progress::kCompleted || left_behind) continue;
      const bool forsaken = entry.sequence > group->least_reach;
      if (forsaken || (is_open(entry) && group->rules() == Rules::kNccl)) {
        keep_earlier(head, {group, member, &entry});
      }
      if (!forsaken) continue;
      keep_earlier(forsaken_[rank], {group, member, &entry});
      break;
    }
    const std::span<const Entry> transfers = member->transfers();
    const auto open = std::ranges::find_if(transfers, is_open);
    if (open != transfers.end()) keep_earlier(head, {group, member, &*open});
  }
  const Place last = view.last_call();
  if (last && last.entry->progress != Progress::kCompleted && last.group->lacks_member &&
      !is_transfer(last.entry->call->operation) && view.late_by.count() == 0) {
    keep_earlier(head, last);
  }
}

bool Waits::follows_a_hang(const Place& place) const {
  const Place& hang = forsaken_[place.member->rank];
  return hang && hang.is_before(place);
}

// Transfers carry no number that both ends share. They pair by order where both rings go back to
// the start, and otherwise by their order among the unfinished ones.
Place Waits::counterpart(const Place& transfer) {
  const Member* peer = transfer.peer();
  if (peer == nullptr || peer->dump == nullptr) return {};
  const bool from_start = transfer.member->dump->whole && peer->dump->whole;
  const Call& call = *transfer.entry->call;
  int64_t earlier = 0;
  for (const Entry& entry : std::span(transfer.member->transfers().data(), transfer.entry)) {
    earlier += entry.call->operation == call.operation && entry.call->peer == call.peer &&
               (from_start || is_open(entry));
  }
  for (const Entry& entry : peer->transfers()) {
    const Place other{transfer.group, peer, &entry};
    if (entry.call->operation != call.operation && other.peer() == transfer.member &&
        (from_start || is_open(entry)) && earlier-- == 0) {
      return other;
    }
  }
  return {};
}

std::vector<Place> Waits::launched_with(const Place& head) const {
  if (!is_transfer(head.entry->call->operation)) return {head};
  std::vector<Place> batch;
  for (const Entry& entry : head.member->transfers()) {
    if (entry.launch == head.entry->launch) batch.push_back({head.group, head.member, &entry});
  }
  return batch;
}

void Waits::add_blocker(const Place& call, const Member& member, const Place& own, bool has_started,
                        Blockers& blockers) const {
  const Place& head = heads_[member.rank];
  if (job_.ranks[member.rank].dumps.empty() ||
      (member.dump == nullptr && !head && is_open(*call.entry))) {
    blockers.silent.push_back(member.rank);
  } else if (!has_started && !head) {
    blockers.absent.push_back(member.rank);
  } else if (!has_started ||
             (own && head && own.entry->progress != Progress::kCompleted && head.is_before(own))) {
    blockers.busy.emplace_back(member.rank, own);
  } else if (own && own.entry->progress == Progress::kEnded) {
    blockers.overtaken =
        blockers.overtaken || own.is_before(head ? head : job_.ranks[member.rank].last_call());
  }
}

Waits::Blockers Waits::blockers_of(const Place& call) const {
  Blockers blockers;
  if (is_transfer(call.entry->call->operation)) {
    const Place own = counterpart(call);
    if (call.peer() != nullptr)
      add_blocker(call, *call.peer(), own, static_cast<bool>(own), blockers);
    return blockers;
  }
  const int64_t sequence = call.entry->sequence;
  for (const Member& member : call.group->members) {
    // A call that is still open would be in the ring, had the member started it.
    const bool has_started =
        member.reach >= sequence && (member.track != nullptr || !is_open(*call.entry));
    add_blocker(call, member, {call.group, &member, member.find(sequence)}, has_started, blockers);
  }
  if (call.group->lacks_member && blockers.silent.empty()) {
    for (int rank = 0; rank < std::ssize(job_.ranks); ++rank) {
      if (job_.ranks[rank].dumps.empty()) blockers.silent.push_back(rank);
    }
  }
  return blockers;
}

std::vector<std::pair<Place, Place>> Waits::find_crossing(Place start) const {
  std::vector<std::pair<Place, Place>> links;
  std::map<int, size_t> passed;  // By rank, its link.
  while (true) {
    std::optional<std::pair<int, Place>> next;
    for (const Place& call : launched_with(start)) {
      const Blockers blockers = blockers_of(call);
      if (!blockers.busy.empty()) next = blockers.busy.front();
    }
    if (!next || !next->second) return {};
    const auto [place, is_new] = passed.try_emplace(next->first, links.size());
    if (!is_new) return {links.begin() + static_cast<ptrdiff_t>(place->second), links.end()};
    start = heads_[next->first];
    links.emplace_back(start, next->second);
  }
}

// Either no call had yet outlived its timeout, or each has completed on some other rank.
bool Waits::is_in_flight() const {
  bool timed_out = false;
  std::set<std::pair<const Communicator*, int64_t>> collectives;
  bool nowhere_completed = false;
  for (const Place& head : heads_) {
    if (!head) continue;
    const Entry& entry = *head.entry;
    timed_out = timed_out || head.member->dump->written >= entry.created + entry.call->timeout;
    if (is_transfer(entry.call->operation)) {
      const Place other = counterpart(head);
      nowhere_completed = nowhere_completed || !other || is_open(*other.entry);
    } else if (collectives.emplace(head.group, entry.sequence).second) {
      nowhere_completed =
          nowhere_completed || std::ranges::none_of(head.group->members, [&](const Member& member) {
            const Entry* own = member.find(entry.sequence);
            return own != nullptr && own->progress == Progress::kCompleted;
          });
    }
  }
  return !timed_out || !nowhere_completed;
}

std::optional<Root> Waits::find_root() const {
  std::optional<Root> best;
  std::tuple<Root::Kind, bool, bool, Time> least_doubt;
  // Of calls that lack the same rank, one that also waits for the other's ranks came second.
  const auto consider = [&](const Place& call, const Blockers& blockers, Root::Kind kind) {
    const std::tuple doubt(kind, !blockers.busy.empty(),
                           kind == Root::Kind::kSilent && blockers.overtaken, call.entry->created);
    if (best && least_doubt <= doubt) return;
    least_doubt = doubt;
    best = {kind, call, kind == Root::Kind::kAbsent ? blockers.absent : blockers.silent};
  };
  std::set<std::pair<const Communicator*, int64_t>> considered;
  for (const Place& head : heads_) {
    if (!head) continue;
    if (!is_transfer(head.entry->call->operation) &&
        !considered.emplace(head.group, head.entry->sequence).second) {
      continue;
    }
    // A batch waits for all its transfers, so it could run only if each of them could.
    bool can_run = true;
    for (const Place& call : launched_with(head)) {
      const Blockers blockers = blockers_of(call);
      if (blockers.kind() == Root::Kind::kAllJoined) continue;
      can_run = false;
      consider(call, blockers, blockers.kind());
    }
    if (can_run) consider(head, {}, Root::Kind::kAllJoined);
  }
  if (!best) return best;
  if (best->kind == Root::Kind::kCircle) best->crossing = find_crossing(best->call);
  best->in_flight =
      (best->kind == Root::Kind::kAllJoined || !best->crossing.empty()) && is_in_flight();
  return best;
}

}  // namespace lockstep::test::internal::recorder
