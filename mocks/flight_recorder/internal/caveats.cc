#include "lockstep/mocks/flight_recorder/internal/caveats.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal::recorder {
namespace {

class Caveats {
 public:
  /// Nothing is added if there are no ranks. They take the place of {} in `message`.
  void add(const char* code, const std::set<int>& ranks, fmt::format_string<std::string> message,
           const std::string& rest = {}) {
    if (ranks.empty()) return;
    const std::vector listed(ranks.begin(), ranks.end());
    findings.push_back({code, listed, fmt::format(message, format_ranks(listed)) + rest});
  }

  void add(const char* code, const std::vector<const Dump*>& dumps,
           fmt::format_string<std::string> message) {
    if (dumps.empty()) return;
    std::set<int> ranks;
    for (const Dump* dump : dumps) ranks.insert(dump->rank);
    add(code, ranks, message,
        fmt::format(" See {}{}.", std::ranges::min(dumps, {}, &Dump::file)->file,
                    dumps.size() > 1 ? fmt::format(" and {} more", dumps.size() - 1) : ""));
  }

  std::vector<Finding> findings;
};

// A Gloo call that has succeeded may stay open for a moment on some ranks, but hardly on all.
void note_unfinished(const Job& job, Caveats& caveats) {
  std::set<int> ranks;
  Place first;
  for (const auto& group : job.groups) {
    std::vector<Place> open;
    for (const Member& member : group->members) {
      for (const std::span<const Entry> entries : {member.collectives, member.transfers()}) {
        const auto entry = std::ranges::find(entries, Progress::kOpen, &Entry::progress);
        if (entry != entries.end()) open.push_back({group.get(), &member, &*entry});
      }
    }
    if (group->rules() == Rules::kGloo && open.size() < group->members.size()) continue;
    for (const Place& call : open) {
      ranks.insert(call.member->rank);
      if (!first || call.entry->created < first.entry->created) first = call;
    }
  }
  if (!first) return;
  caveats.add("calls_under_way", ranks, "Calls were under way on {}, from ",
              describe_call(first.summary()) +
                  " on, and nothing in the dumps keeps them from finishing. If the job hung there, "
                  "dump it again once its timeout has passed.");
}

// Of groups whose members are not listed, one that seems smaller than the rest may lack somebody.
void note_small_groups(const Job& job, Caveats& caveats) {
  size_t usual = 2;
  for (const auto& group : job.groups) {
    if (!group->listed && group->members.size() < job.ranks.size())
      usual = std::max(usual, group->members.size());
  }
  std::set<int> ranks;
  for (const auto& group : job.groups) {
    if (group->listed || group->is_world || group->members.size() >= usual) continue;
    for (const Member& member : group->members) ranks.insert(member.rank);
  }
  caveats.add("unknown_members", ranks,
              "The dumps do not list the members of a group of {}. If it has more, they made none "
              "of its calls.");
}

}  // namespace

std::vector<Finding> find_caveats(const SortedDumps& dumps, const Job& job, bool cause_named) {
  Caveats caveats;
  caveats.add("stale_dump", dumps.stale,
              "Dumps of {} are older than the others, and were left out.");
  caveats.add("stale_dump", dumps.doubtful,
              "Dumps of {} are of an earlier run, or their clocks are behind. They end where the "
              "others do, and were kept.");

  std::set<int> silent;
  std::set<int> with_unknown_calls;
  std::set<std::string> unknown_calls;
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    const RankView& view = job.ranks[rank];
    if (view.dumps.empty() && !view.is_stale) silent.insert(rank);
    for (const Dump* dump : view.dumps) {
      if (!dump->unknown_calls.empty()) with_unknown_calls.insert(rank);
      unknown_calls.insert(dump->unknown_calls.begin(), dump->unknown_calls.end());
    }
  }
  caveats.add("unknown_call", with_unknown_calls, "Calls of {} with unknown names were left out: ",
              fmt::format("{}.", fmt::join(unknown_calls, ", ")));
  caveats.add("unknown_members",
              std::set(job.ranks_with_unplaced_calls.begin(), job.ranks_with_unplaced_calls.end()),
              "Calls of {} in groups with no name were left out. Give each group a name.");
  if (cause_named) return caveats.findings;

  caveats.add("no_dump", silent, "There is no dump of {}.");
  note_small_groups(job, caveats);
  note_unfinished(job, caveats);
  return caveats.findings;
}

}  // namespace lockstep::test::internal::recorder
