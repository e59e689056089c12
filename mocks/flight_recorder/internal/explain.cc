#include "lockstep/mocks/flight_recorder/internal/explain.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/flight_recorder/internal/caveats.h"
#include "lockstep/mocks/flight_recorder/internal/lanes.h"
#include "lockstep/mocks/flight_recorder/internal/pairing.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal::recorder {
namespace {

void fill_in(ProcessRecord& record, const RankView& view, const Place& waiting_in, bool awaited) {
  using enum Sighting::State;
  if (waiting_in) {
    record.waiting_in = waiting_in.summary();
  } else if (view.late_by.count() > 0) {
    record.sleeping_for = std::chrono::round<std::chrono::seconds>(view.late_by);
  } else if (view.dumps.empty()) {
    record.last_seen = {view.is_stale ? kStaleDump : kNoDump};
  } else {
    record.last_seen = {awaited ? kAbsent : kIdle};
    if (const Place last = view.last_call()) record.last_seen->last_call = last.summary();
  }
}

Failure diagnose_root(const Root& root, const Records& records) {
  if (root.kind == Root::Kind::kSilent) {
    return diagnose_silence(records, root.call.summary(), root.ranks);
  }
  if (!root.crossing.empty()) {
    Crossing crossing;
    for (const auto& [earlier, later] : root.crossing) {
      crossing.push_back({records[earlier.member->rank], earlier.summary(), later.summary()});
    }
    return diagnose_crossing(crossing);
  }
  const bool all_joined = root.kind == Root::Kind::kAllJoined;
  const bool stalled = std::ranges::any_of(
      root.ranks, [&](int rank) { return records[rank]->sleeping_for.has_value(); });
  return diagnose_deadlock(records, all_joined || stalled, Holdup{root.call.summary(), all_joined});
}

// A line on each group that the message names, beginning with that of the cause.
std::string describe_groups(const Job& job, const Communicator& first, const std::string& message) {
  constexpr size_t kMostGroups = 4;
  std::vector<const Communicator*> named;
  for (const auto& group : job.groups) {
    const std::string mention = fmt::format("of group {}", group->number);
    if (message.find(mention + ":") == std::string::npos && group.get() != &first) continue;
    if (group->number != 0)
      named.insert(group.get() == &first ? named.begin() : named.end(), group.get());
  }
  named.resize(std::min(named.size(), kMostGroups));
  std::string text;
  for (const Communicator* group : named) {
    std::vector<int> ranks;
    ranks.reserve(group->members.size());
    for (const Member& member : group->members) ranks.push_back(member.rank);
    const bool described = !group->description.empty() && group->description != "undefined";
    text += fmt::format("\nGroup {}{} {} {}, over {}.", group->number,
                        described ? " (" + group->description + ")" : "",
                        group->listed || group->is_world ? "has" : "has at least",
                        format_ranks(ranks), group->backend);
  }
  return text;
}

void add_facts(const Job& job, Report& report) {
  report.world_size = static_cast<int>(job.ranks.size());
  report.backend = job.groups.front()->backend;
  for (const auto& group : job.groups) {
    if (group->rules() == Rules::kNccl) report.backend = group->backend;
  }
  for (int rank = 0; rank < report.world_size; ++rank) {
    report.ranks.push_back({.rank = rank, .device = report.backend == "gloo" ? "cpu" : "cuda"});
  }
}

}  // namespace

Report explain(std::span<const Dump> dumps, bool with_timeline) {
  if (std::ranges::all_of(dumps, [](const Dump& dump) { return dump.tracks.empty(); })) {
    throw Error(
        "The dumps hold no calls. Set TORCH_FR_BUFFER_SIZE=2000 before the job starts, or it "
        "records nothing.");
  }
  const SortedDumps sorted = sort_out_stale(dumps);
  Job job(sorted.current, sorted.stale);
  if (job.groups.empty()) {
    throw Error(
        "No call in the dumps can be paired: they are stale, or their groups have no names.");
  }
  job.leave_out_late_calls();
  const Waits waits(job);
  const std::optional<Root> root = waits.find_root();

  std::vector<ProcessRecord> processes(job.ranks.size());
  std::vector<ProcessRecord*> by_rank;
  for (ProcessRecord& process : processes) {
    process.index = static_cast<int>(by_rank.size());
    by_rank.push_back(&process);
  }
  const Records records(by_rank.begin(), by_rank.end());
  const Pairing pairing = pair_calls(job, waits, root, by_rank);

  const bool hangs = root && !root->in_flight;
  std::vector<Place> stops(job.ranks.size());
  if (hangs || pairing.first) {
    const std::set<int> awaited =
        hangs ? std::set(root->ranks.begin(), root->ranks.end()) : std::set<int>();
    for (int rank = 0; rank < std::ssize(stops); ++rank) {
      stops[rank] = waits.waiting_in(rank);
      fill_in(processes[rank], job.ranks[rank], stops[rank], awaited.contains(rank));
    }
  }

  Failure verdict{Outcome::kCompleted,
                  fmt::format("completed: the calls in {} agree, and none waits for a rank",
                              counted(std::ssize(sorted.current), "dump"))};
  if (pairing.first) {
    verdict = diagnose_mismatch(records, pairing.first->mismatch);
    verdict.message += describe_groups(job, *pairing.first->calls.front().group, verdict.message);
    for (const Place& call : pairing.first->calls) stops[call.member->rank] = call;
  } else if (hangs) {
    verdict = diagnose_root(*root, records);
    verdict.message += describe_groups(job, *root->call.group, verdict.message);
  }

  Report report{.outcome = verdict.outcome,
                .message = verdict.message,
                .findings = find_caveats(sorted, job, verdict.outcome != Outcome::kCompleted),
                .attempts = {{verdict.outcome, verdict.message}}};
  std::ranges::copy(pairing.findings, std::back_inserter(report.findings));
  add_facts(job, report);
  if (with_timeline) report.attempts.front().timeline = draw_last_calls(job, records, stops);
  return report;
}

}  // namespace lockstep::test::internal::recorder
