#include "lockstep/mocks/internal/checks/replica_check.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {
namespace {

std::string table_of_values(const std::map<uint64_t, std::vector<int>>& ranks_by_value) {
  std::vector<std::vector<int>> groups;
  groups.reserve(ranks_by_value.size());
  for (const auto& [digest, ranks] : ranks_by_value) groups.push_back(ranks);
  std::ranges::sort(groups);
  constexpr size_t kMostShown = 6;
  std::vector<std::vector<std::string>> rows;
  for (size_t i = 0; i < std::min(groups.size(), kMostShown); ++i) {
    rows.push_back({format_ranks(groups[i]), fmt::format("value {}", static_cast<char>('A' + i))});
  }
  if (groups.size() > kMostShown)
    rows.push_back({fmt::format("and {} more values", groups.size() - kMostShown)});
  return format_table(rows);
}

}  // namespace

void ReplicaCheck::add(int rank, const StepObservation& observation) {
  if (divergence_) return;
  if (observation.layout) {
    if (!newest_layout_ || *newest_layout_ != *observation.layout)
      newest_layout_ = std::make_shared<const ParameterLayout>(*observation.layout);
    layouts_[rank] = newest_layout_;
  }
  const auto entry = rounds_.try_emplace({observation.group, observation.step}).first;
  entry->second.push_back({rank, layouts_.at(rank), observation.parameters, observation.gradients,
                           observation.reduced});
  if (std::ssize(entry->second) < observation.group_size) return;
  Round round = std::move(rounds_.extract(entry).mapped());
  std::ranges::sort(round, {}, &Arrival::rank);

  Matching& matching = matchings_[observation.group];
  if (!std::ranges::equal(matching.layouts, round, {}, {}, &Arrival::layout))
    matching = match(round, observation.group);
  const auto value = [&](Copy copy) { return round[copy.arrival].parameters[copy.parameter]; };
  for (const Copies& copies : matching.parameters) {
    if (std::ranges::count(copies.all, value(copies.all[0]), value) == std::ssize(copies.all))
      continue;
    divergence_ = describe(round, copies, observation.step);
    return;
  }
}

std::optional<uint64_t> ReplicaCheck::part_of(int rank) const {
  const auto found = parts_.find(rank);
  return found == parts_.end() ? std::nullopt : std::optional(found->second);
}

bool ReplicaCheck::is_hand_written(int rank) const {
  const auto found = layouts_.find(rank);
  return found != layouts_.end() && found->second->source != ParameterLayout::Source::kTrainer;
}

// Parameters of one origin are replicas. So are those whose gradients were reduced to one value,
// wherever they started.
std::map<uint64_t, ReplicaCheck::Copies> ReplicaCheck::divide(const Round& round,
                                                              const std::vector<Copy>& namesakes) {
  std::map<uint64_t, Copies> by_origin;
  std::map<uint64_t, std::map<uint64_t, int>> origins_by_gradient;
  int smallest_subgroup = 0;
  for (const Copy copy : namesakes) {
    const Arrival& arrival = round[copy.arrival];
    const ParameterFacts& facts = arrival.layout->parameters[copy.parameter];
    by_origin[facts.origin].all.push_back(copy);
    if (!facts.averaged) continue;
    const uint64_t gradient =
        facts.gradient != 0 ? facts.gradient : arrival.gradients[copy.parameter];
    ++origins_by_gradient[gradient][facts.origin];
    const int size = arrival.layout->smallest_subgroup;
    if (size > 0 && (smallest_subgroup == 0 || size < smallest_subgroup)) smallest_subgroup = size;
  }
  for (const auto& [gradient, origins] : origins_by_gradient) {
    // Each slice may have been averaged in a subgroup of its own, with equal results by chance.
    const auto fills_a_subgroup = [&](const auto& each) {
      return each.second >= smallest_subgroup;
    };
    if (smallest_subgroup > 0 && std::ranges::all_of(origins, fills_a_subgroup)) continue;
    Copies& joined = by_origin[origins.begin()->first];
    for (auto origin = std::next(origins.begin()); origin != origins.end(); ++origin) {
      std::ranges::copy(std::exchange(by_origin[origin->first].all, {}),
                        std::back_inserter(joined.all));
      joined.started_apart = true;
    }
    std::ranges::sort(joined.all, {}, &Copy::arrival);
  }
  return by_origin;
}

ReplicaCheck::Matching ReplicaCheck::match(const Round& round, int group) {
  Matching matching;
  std::map<std::pair<std::string_view, uint64_t>, size_t> places;
  std::vector<std::vector<Copy>> namesakes;  // In the modules' order, so that the first is named.
  for (uint32_t arrival = 0; arrival < round.size(); ++arrival) {
    const auto& parameters = matching.layouts.emplace_back(round[arrival].layout)->parameters;
    for (uint32_t i = 0; i < parameters.size(); ++i) {
      const auto [place, added] =
          places.try_emplace({parameters[i].name, parameters[i].shape}, namesakes.size());
      if (added) namesakes.emplace_back();
      namesakes[place->second].push_back({arrival, i});
    }
  }

  std::vector parts(round.size(), lockstep::internal::Digest().add(group));
  uint64_t number = 0;
  for (const std::vector<Copy>& each : namesakes) {
    for (auto& [origin, copies] : divide(round, each)) {
      ++number;
      for (const Copy copy : copies.all) parts[copy.arrival].add(number);
      if (copies.all.size() > 1) matching.parameters.push_back(std::move(copies));
    }
  }
  for (size_t i = 0; i < round.size(); ++i) parts_[round[i].rank] = parts[i].value();
  return matching;
}

std::string ReplicaCheck::describe(const Round& round, const Copies& copies, int64_t step) {
  const Copy first = copies.all.front();
  const ParameterLayout& layout = *round[first.arrival].layout;
  const uint64_t gradient = round[first.arrival].gradients[first.parameter];
  std::map<uint64_t, std::vector<int>> by_value;
  bool reduced = true;
  bool gradients_differ = false;
  for (const Copy copy : copies.all) {
    const Arrival& arrival = round[copy.arrival];
    by_value[arrival.parameters[copy.parameter]].push_back(arrival.rank);
    reduced &= arrival.reduced;
    gradients_differ |= arrival.gradients[copy.parameter] != gradient;
  }

  const char* cause =
      copies.started_apart
          ? "Its gradient is averaged, but the ranks started from different values. Broadcast the "
            "initial parameters from one rank."
      : !reduced ? "No gradient reduction ran in this step. Run the backward pass through "
                   "DistributedDataParallel, or all-reduce this gradient."
      : gradients_differ
          ? "The gradients differ too. Either no reduction covers this one, or some were added "
            "after the last reduction, as by a micro-batch that was not synchronized, or a rank "
            "changed them."
      : gradient == 0
          ? "It has no gradient to compare. Look for one that is not reduced, and for a rank that "
            "changed it by itself."
          : "The gradients are equal, so a rank started from other values, changed its parameters "
            "by itself, or has other optimizer settings.";
  const bool is_guess = layout.source == ParameterLayout::Source::kInferred;
  return fmt::format("{} differs between ranks after optimizer step {}{}\n{}{}{}",
                     layout.parameters[first.parameter].name, step,
                     layout.place.empty() ? "" : " at " + layout.place, table_of_values(by_value),
                     cause,
                     is_guess ? " If it is meant to differ, name it in StepNotes::slices." : "");
}

}  // namespace lockstep::test::internal
