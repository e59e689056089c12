#include "lockstep/mocks/internal/checks/replica_check.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void ReplicaCheck::add(int rank, const StepObservation& observation) {
  if (divergence_ || observation.replicas < 2) return;
  if (!observation.names.empty()) names_[observation.group] = observation.names;
  const auto entry = rounds_.try_emplace({observation.group, observation.step}).first;
  Round& round = entry->second;
  Version& version = round.versions[observation.parameters];
  version.ranks.push_back(rank);
  version.gradients = observation.gradients;
  round.reduced &= observation.reduced;
  if (++round.arrived < observation.replicas) return;
  if (round.versions.size() > 1) divergence_ = describe(round, observation);
  rounds_.erase(entry);
}

std::string ReplicaCheck::describe(const Round& round, const StepObservation& last) const {
  // In sorted order, the two ends have the shortest common beginning.
  const auto& [lowest, one] = *round.versions.begin();
  const auto& [highest, another] = *round.versions.rbegin();
  const size_t first = std::ranges::mismatch(lowest, highest).in1 - lowest.begin();
  const std::vector<std::string>& names = names_.at(last.group);

  std::map<uint64_t, std::vector<int>> by_value;
  for (const auto& [digests, version] : round.versions) {
    std::ranges::copy(version.ranks,
                      std::back_inserter(by_value[first < digests.size() ? digests[first] : 0]));
  }
  std::vector<std::vector<int>> groups;
  groups.reserve(by_value.size());
  for (auto& [digest, ranks] : by_value) {
    std::ranges::sort(ranks);
    groups.push_back(std::move(ranks));
  }
  std::ranges::sort(groups);
  constexpr size_t kMostShown = 6;
  std::vector<std::vector<std::string>> rows;
  for (size_t i = 0; i < std::min(groups.size(), kMostShown); ++i) {
    rows.push_back({format_ranks(groups[i]), fmt::format("value {}", static_cast<char>('A' + i))});
  }
  if (groups.size() > kMostShown)
    rows.push_back({fmt::format("and {} more values", groups.size() - kMostShown)});

  const char* cause =
      !round.reduced ? "No gradient reduction ran in this step. Run the backward pass through "
                       "DistributedDataParallel."
      : one.gradients != another.gradients && !last.parameters.empty()
          ? "The gradients differ too. Either some were added after the last reduction, as by a "
            "micro-batch that was not synchronized, or a rank changed them."
          : "The gradients are equal, so a rank started from other values, changed its parameters "
            "by itself, or has other optimizer settings.";
  return fmt::format("{} differs between ranks after optimizer step {}\n{}{}",
                     first < names.size() ? names[first] : "the number of parameters", last.step,
                     format_table(rows), cause);
}

}  // namespace lockstep::test::internal
