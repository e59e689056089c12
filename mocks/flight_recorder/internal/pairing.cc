#include "lockstep/mocks/flight_recorder/internal/pairing.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <unordered_map>

#include <fmt/format.h>

#include "lockstep/mocks/internal/judge/agreement.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal::recorder {
namespace {

// Backends move elements, so a scalar meets a tensor of one, and a matrix its flat form.
int64_t compared_elements(const Call& call) {
  return call.operation == Operation::kAllToAll ? 0 : call.elements;
}

Requests as_requests(const std::vector<Place>& places) {
  Requests requests;
  for (const Place& place : places) {
    const Call& call = *place.entry->call;
    Request request{
        .summary = place.summary(), .rank = place.member->rank, .elements_expected = call.parts};
    request.summary.shape = {compared_elements(call)};
    requests.push_back(std::make_shared<Request>(std::move(request)));
  }
  return requests;
}

/// All that was started under one number of a group. The judge is shown one call of each kind.
struct Turn {
  static constexpr size_t kMostKinds = 8;

  void add(const Place& place) {
    const Call& call = *place.entry->call;
    if (call.operation == Operation::kAllToAll) {
      ++exchanging;
      sent += call.elements;
      received += call.elements_received;
    }
    const auto has_arguments = [&](const Place& kind) {
      const Call& known = *kind.entry->call;
      return known.operation == call.operation && known.dtype == call.dtype &&
             compared_elements(known) == compared_elements(call) && known.parts == call.parts;
    };
    const auto is_same = [&](const Place& kind) {
      const Call& known = *kind.entry->call;
      return &known == &call || (has_arguments(kind) && known.line == call.line &&
                                 std::strcmp(known.file, call.file) == 0);
    };
    if (std::ranges::any_of(kinds, is_same)) return;
    if (kinds.size() < kMostKinds) {
      kinds.push_back(place);
    } else if (!has_arguments(kinds.front())) {
      kinds.back() = place;
    }
  }

  std::vector<Place> kinds;
  size_t exchanging = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
};

class Pairer {
 public:
  Pairer(const Waits& waits, const std::vector<ProcessRecord*>& records)
      : waits_(waits), records_(records) {}

  void pair_collectives(const Communicator& group) {
    std::unordered_map<int64_t, Turn> turns;
    for (const Member& member : group.members) {
      for (const Entry& entry : member.collectives)
        turns[entry.sequence].add({&group, &member, &entry});
    }
    std::map<int64_t, const Turn*> in_order;
    for (const auto& [sequence, turn] : turns) {
      if (turn.kinds.size() > 1 || turn.sent != turn.received) in_order[sequence] = &turn;
    }
    for (const auto& [sequence, turn] : in_order) {
      const Requests kinds = as_requests(turn->kinds);
      // Once the ranks are out of step, no later pairing means anything.
      if (find_difference(kinds, records_)) return judge(calls_at(group, sequence));
      // A dump has the totals of an all-to-all, but not how they are split.
      if (group.listed && turn->exchanging == group.members.size() &&
          turn->sent != turn->received) {
        return blame({.difference = "split sizes",
                      .advice = fmt::format(
                          "Together they send {} and expect {}. Exchange the split sizes first.",
                          counted(static_cast<int64_t>(turn->sent), "element"), turn->received)},
                     calls_at(group, sequence));
      }
      note_sites(group, kinds);
    }
  }

  // Only rings that go back to the start show for certain which send met which recv.
  void pair_transfers(const Communicator& group) {
    using Ends = std::pair<const Member*, const Member*>;
    std::map<Ends, std::pair<std::vector<Place>, std::vector<Place>>> lines;
    for (const Member& member : group.members) {
      for (const Entry& entry : member.transfers()) {
        const Place place{&group, &member, &entry};
        if (!member.dump->whole || place.peer() == nullptr) continue;
        if (entry.call->operation == Operation::kSend) {
          lines[{&member, place.peer()}].first.push_back(place);
        } else {
          lines[{place.peer(), &member}].second.push_back(place);
        }
      }
    }
    for (const auto& [ends, line] : lines) {
      const auto& [sends, recvs] = line;
      const auto [send, recv] = std::ranges::mismatch(sends, recvs, {}, data_of, data_of);
      if (send != sends.end() && recv != recvs.end()) judge({*send, *recv});
    }
  }

  /// What a rank calls after it has given up on a partner is an effect, and is not compared.
  void judge(std::vector<Place> calls) {
    std::erase_if(calls, [&](const Place& call) { return waits_.follows_a_hang(call); });
    if (calls.empty()) return;
    if (auto mismatch = find_difference(as_requests(calls), records_)) {
      blame(std::move(*mismatch), std::move(calls));
    }
  }

  Pairing pairing;

 private:
  static std::pair<c10::ScalarType, int64_t> data_of(const Place& place) {
    return {place.entry->call->dtype, place.entry->call->elements};
  }

  static std::vector<Place> calls_at(const Communicator& group, int64_t sequence) {
    std::vector<Place> calls;
    for (const Member& member : group.members) {
      if (const Entry* entry = member.find(sequence)) calls.push_back({&group, &member, entry});
    }
    return calls;
  }

  // A rank's own order says which of two came first. Clocks decide only if no rank made both.
  static bool came_first(const std::vector<Place>& one, const std::vector<Place>& other) {
    std::unordered_map<int, const Place*> by_rank;
    for (const Place& call : other) by_rank[call.member->rank] = &call;
    for (const Place& call : one) {
      const auto same_rank = by_rank.find(call.member->rank);
      if (same_rank != by_rank.end()) return call.is_before(*same_rank->second);
    }
    return one.front().entry->created < other.front().entry->created;
  }

  void blame(Mismatch mismatch, std::vector<Place> calls) {
    if (pairing.first && !came_first(calls, pairing.first->calls)) return;
    for (const Place& call : calls) {
      mismatch.calls.emplace_back(records_[call.member->rank], call.summary());
    }
    pairing.first = {std::move(mismatch), std::move(calls)};
  }

  void note_sites(const Communicator& group, const Requests& kinds) {
    constexpr size_t kMostFindings = 4;
    const std::optional<OtherSite> sites = find_other_site(kinds, records_);
    if (!sites || sites_noted_.size() == kMostFindings || !sites_noted_.insert(sites->key).second)
      return;
    Finding finding{.code = sites->warning.code, .message = sites->warning.message};
    for (const Member& member : group.members) finding.ranks.push_back(member.rank);
    std::ranges::sort(finding.ranks);
    pairing.findings.push_back(std::move(finding));
  }

  const Waits& waits_;
  const std::vector<ProcessRecord*>& records_;
  std::set<std::string> sites_noted_;
};

}  // namespace

Pairing pair_calls(const Job& job, const Waits& waits, const std::optional<Root>& root,
                   const std::vector<ProcessRecord*>& records) {
  Pairer pairer(waits, records);
  for (const auto& group : job.groups) {
    pairer.pair_collectives(*group);
    pairer.pair_transfers(*group);
  }
  // Where a send and a recv wait for nothing but each other, they are a pair in any ring.
  if (root && root->kind == Root::Kind::kAllJoined && !root->in_flight &&
      is_transfer(root->call.entry->call->operation)) {
    if (const Place other = Waits::counterpart(root->call)) pairer.judge({root->call, other});
  }
  return std::move(pairer.pairing);
}

}  // namespace lockstep::test::internal::recorder
