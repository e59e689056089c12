#include "lockstep/mocks/internal/checks/non_finite_check.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void NonFiniteCheck::add(int rank, const NonFiniteObservation& observation) {
  Sighting& sighting = sightings_[{observation.step, observation.kind}];
  const auto place = sighting.ranks.insert(std::ranges::upper_bound(sighting.ranks, rank), rank);
  if (place == sighting.ranks.begin()) sighting.name = observation.name;
}

std::optional<Finding> NonFiniteCheck::finding() const {
  if (sightings_.empty()) return std::nullopt;
  using Kind = NonFiniteObservation::Kind;
  const auto& [when, first] = *sightings_.begin();
  const auto [step, kind] = when;
  const std::string where = kind == Kind::kLoss       ? "the loss"
                            : kind == Kind::kGradient ? "the gradients, from a finite loss,"
                                                      : "the parameter " + first.name;
  return Finding{"non_finite", first.ranks,
                 fmt::format("A NaN or infinity first arose in {} on {}, in step {}.", where,
                             format_ranks(first.ranks), step)};
}

}  // namespace lockstep::test::internal
