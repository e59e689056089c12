#include "lockstep/mocks/report/internal/diagnosis.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {
namespace {

// Lines about ranks, in which ranks that differ only in their GPU's number share one.
class FoldedRows {
 public:
  /// If the rows are too many, those nearest to the cause are shown.
  enum class Role { kCause, kWaitsForCause, kBystander };

  void add(const ProcessRecord& process, const std::string& state, const std::string& detail = {},
           Role role = Role::kCause) {
    Row& row = find({state, detail, "", ""});
    row.ranks.push_back(process.rank());
    row.role = role;
  }

  void add(const ProcessRecord& process, const std::string& state, const std::string& prefix,
           const CallSummary& call, Role role = Role::kCause) {
    Row& row = find({state, prefix + describe_arguments(call),
                     call.device.is_cuda() ? "cuda" : "cpu", describe_site(call)});
    row.ranks.push_back(process.rank());
    row.role = role;
    if (call.device.is_cuda() && call.device.has_index()) row.gpus.push_back(call.device.index());
  }

  std::string text() const {
    constexpr size_t kMostRows = 12;
    std::vector<const Rows::value_type*> sorted;
    sorted.reserve(rows_.size());
    for (const auto& row : rows_) sorted.push_back(&row);
    std::ranges::stable_sort(sorted, {},
                             [](auto* row) { return std::ranges::min(row->second.ranks); });
    if (sorted.size() > kMostRows) {
      std::ranges::stable_sort(sorted, {}, [](auto* row) { return row->second.role; });
    }
    std::vector<std::vector<std::string>> cells;
    for (const auto* entry : sorted) {
      if (cells.size() == kMostRows) {
        cells.push_back({fmt::format("and {} more groups of ranks", sorted.size() - kMostRows)});
        break;
      }
      const auto& [state, detail, device, site] = entry->first;
      const Row& row = entry->second;
      cells.push_back({format_ranks(row.ranks), state, detail});
      if (!device.empty()) cells.back().back() += " on " + device;
      if (!row.gpus.empty()) cells.back().back() += ":" + format_runs(row.gpus);
      if (!site.empty()) cells.back().push_back(site);
    }
    return format_table(cells);
  }

 private:
  struct Row {
    std::vector<int> ranks;
    std::vector<int> gpus;
    Role role = Role::kCause;
  };
  using Rows = std::map<std::array<std::string, 4>, Row>;

  Row& find(const Rows::key_type& key) { return rows_[key]; }

  Rows rows_;
};

// The most batches that any rank began in its epoch. A rank whose data ended sooner was short.
int64_t most_batches(const Records& records) {
  int64_t most = 0;
  for (const ProcessRecord* process : records) most = std::max(most, process->batches_started);
  return most;
}

bool is_short(const ProcessRecord& process, int64_t most) {
  return process.data_ran_out && process.batches_started < most;
}

bool data_is_uneven(const Records& records) {
  const int64_t most = most_batches(records);
  return std::ranges::any_of(records, [&](auto* process) { return is_short(*process, most); });
}

// Says what `process` is doing. Its call goes unnamed if the first line has named it.
void add_state(FoldedRows& rows, const ProcessRecord& process, const std::string& named_call) {
  using Role = FoldedRows::Role;
  const auto& waiting_in = process.lost_partner_in ? process.lost_partner_in : process.waiting_in;
  if (process.failure && !process.lost_partner_in) {
    const std::string& message = process.failure->message;
    rows.add(process, "failed", message.substr(0, message.find('\n')));
  } else if (waiting_in) {
    const std::string call = describe_call(*waiting_in);
    rows.add(process, process.cut_off ? "cut off" : "waiting",
             call == named_call ? "" : "in " + call + ": ", *waiting_in,
             process.cut_off      ? Role::kCause
             : call == named_call ? Role::kWaitsForCause
                                  : Role::kBystander);
  } else if (process.sleeping_for) {
    rows.add(process, "stalled",
             fmt::format("for {} s", std::chrono::duration<double>(*process.sleeping_for).count()));
  } else if (process.last_seen) {
    const auto& [state, last_call] = *process.last_seen;
    const Role role = state == Sighting::State::kIdle ? Role::kBystander : Role::kCause;
    if (last_call) {
      rows.add(process, to_string(state), "after " + describe_call(*last_call) + ": ", *last_call,
               role);
    } else {
      rows.add(process, to_string(state), "", role);
    }
  } else if (process.in_rendezvous) {
    rows.add(process, "waiting", "in rendezvous");
  } else {
    rows.add(process, process.finished ? "finished" : "running");
  }
}

Failure verdict(Outcome outcome, const std::string& headline, const FoldedRows& rows,
                const std::string& advice = {}) {
  std::string text = fmt::format("{}: {}\n{}{}", to_string(outcome), headline, rows.text(), advice);
  text.erase(text.find_last_not_of('\n') + 1);
  return {outcome, text};
}

}  // namespace

Failure diagnose_failure(const Records& records, const ProcessRecord& first) {
  // Of the ranks that failed in the same way, the lowest speaks, so that the schedule does not.
  const ProcessRecord* speaker = &first;
  for (const ProcessRecord* process : records) {
    if (process->failure && !process->lost_partner_in &&
        process->failure->outcome == first.failure->outcome && process->step == first.step &&
        process->rank() < speaker->rank()) {
      speaker = process;
    }
  }
  std::vector<int> alike;
  FoldedRows others;
  for (const ProcessRecord* process : records) {
    if (process->failure && (!process->lost_partner_in || process == speaker) &&
        process->failure->message == speaker->failure->message) {
      alike.push_back(process->rank());
    } else {
      add_state(others, *process, "");
    }
  }
  std::string who = format_ranks(alike, speaker->job ? "rank" : "process");
  if (speaker->step >= 0) who += fmt::format(", step {}", speaker->step);
  const bool whole_launch = !speaker->job && alike.size() == records.size();
  return verdict(first.failure->outcome,
                 (whole_launch ? "" : who + ": ") + speaker->failure->message, others);
}

Failure diagnose_mismatch(const Records& records, const Mismatch& mismatch) {
  if (data_is_uneven(records)) return diagnose_deadlock(records, /*timed_out=*/false);
  FoldedRows rows;
  for (const auto& [process, call] : mismatch.calls) {
    rows.add(*process, describe_call(call), "", call);
  }
  const bool same_call = mismatch.difference != "operation" && mismatch.difference != "purpose";
  return verdict(Outcome::kCollectiveMismatch,
                 fmt::format("the ranks disagree on the {} of {}", mismatch.difference,
                             same_call ? describe_call(mismatch.calls.front().second)
                                       : "their next collective"),
                 rows,
                 !mismatch.advice.empty() ? mismatch.advice
                 : same_call
                     ? fmt::format("Give it the same {} on every rank.", mismatch.difference)
                     : "Collectives pair up by order. Call each one on every rank.");
}

Failure diagnose_crossing(const Crossing& crossing) {
  const auto with_site = [](const CallSummary& call) {
    const std::string site = describe_site(call);
    return describe_call(call) + (site.empty() ? "" : " at " + site);
  };
  FoldedRows rows;
  bool only_transfers = true;
  for (const auto& [process, earlier, later] : crossing) {
    rows.add(*process, "starts " + with_site(earlier), "before " + with_site(later));
    only_transfers =
        only_transfers && is_transfer(earlier.operation) && is_transfer(later.operation);
  }
  return verdict(Outcome::kDeadlock, "the ranks start NCCL calls in orders that cross", rows,
                 only_transfers
                     ? "NCCL runs sends and receives in the order in which they are started, "
                       "wherever wait() is called. Put them between startCoalescing and "
                       "endCoalescing, or let one rank receive first."
                     : "A GPU may run such calls one at a time, wherever wait() is called. Start "
                       "the calls of all groups in one order on every rank.");
}

Failure diagnose_deadlock(const Records& records, bool timed_out,
                          const std::optional<Holdup>& holdup) {
  const int64_t most = most_batches(records);
  // The call in which most ranks wait is the one that the others have left or not reached.
  std::map<std::string, std::vector<int>> waiting;
  for (const ProcessRecord* process : records) {
    if (process->waiting_in && !is_short(*process, most)) {
      waiting[describe_call(*process->waiting_in)].push_back(process->rank());
    }
  }
  const auto largest = std::ranges::max_element(waiting, {}, [](const auto& entry) {
    return std::pair(entry.second.size(), -std::ranges::min(entry.second));
  });
  const std::string call = holdup                     ? describe_call(holdup->call)
                           : largest == waiting.end() ? "a collective"
                                                      : largest->first;

  FoldedRows rows;
  for (const ProcessRecord* process : records) {
    if (is_short(*process, most)) {
      rows.add(*process, "finished", describe_data_end(*process));
    } else {
      add_state(rows, *process, call);
    }
  }
  std::string advice = "Every rank of a group must make the same collectives in the same order.";
  if (data_is_uneven(records)) {
    advice = "Give each rank the same number of batches, or set join_uneven_inputs.";
  } else if (std::ranges::any_of(records, &ProcessRecord::cut_off)) {
    advice = "The ranks that are cut off can no longer reach the others.";
  } else if (holdup && holdup->all_joined) {
    advice =
        "All its ranks started it, with calls that agree. Look for a kernel that never ended, a "
        "fault of a GPU or the network, or ranks that name different roots.";
  } else if (timed_out) {
    advice = "Raise the timeout, or find out why the stalled ranks are slow.";
  } else if (std::ranges::any_of(records, [&](const ProcessRecord* process) {
               return process->connecting &&
                      (waiting.size() > 1 || process->waiting_in->sequence != 1);
             })) {
    advice +=
        " NCCL's first call on a GPU holds the host until its partners make theirs: the peer of a "
        "lone send or recv, and otherwise the whole group.";
  }
  return verdict(Outcome::kDeadlock,
                 call + (timed_out ? " timed out" : " waits for ranks that will never join"), rows,
                 advice);
}

Failure diagnose_silence(const Records& records, const CallSummary& call,
                         const std::vector<int>& silent) {
  const std::string name = describe_call(call);
  FoldedRows rows;
  for (const ProcessRecord* process : records) add_state(rows, *process, name);
  return verdict(
      Outcome::kCrashed,
      fmt::format("{} waits for {}, which left no dump of it", name, format_ranks(silent)), rows,
      "A rank leaves none if it has died, has ended, or is stuck outside any collective. Read the "
      "end of its log, and check that the dumps of every node are here.");
}

}  // namespace lockstep::test::internal
