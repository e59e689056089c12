#include "lockstep/mocks/internal/checks/draw_check.h"

#include <set>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void DrawCheck::add(int rank, const StepObservation& observation) {
  if (observation.draws != 0) drawers_[{observation.step, observation.draws}].push_back(rank);
}

std::optional<Finding> DrawCheck::finding(const ReplicaCheck& replicas) const {
  std::set<int> alike;
  int64_t step = 0;
  for (const auto& [draw, ranks] : drawers_) {
    if (!alike.empty() && draw.first != step) break;
    step = draw.first;
    std::map<uint64_t, std::set<int>> peers;
    for (const int rank : ranks) {
      if (const auto part = replicas.part_of(rank)) peers[*part].insert(rank);
    }
    for (const auto& [part, each] : peers) {
      if (each.size() > 1) alike.insert(each.begin(), each.end());
    }
  }
  if (alike.empty()) return std::nullopt;
  const std::vector<int> ranks(alike.begin(), alike.end());
  return Finding{
      "same_random_numbers", ranks,
      fmt::format("In optimizer step {}, the data-parallel {} drew the same random numbers, so "
                  "their samples share dropout masks and noise. {}",
                  step, format_ranks(ranks),
                  replicas.is_hand_written(ranks.front())
                      ? "Call torch::manual_seed(seed + rank) once the model and the data are made."
                      : "Set the Trainer's seed_each_rank.")};
}

}  // namespace lockstep::test::internal
