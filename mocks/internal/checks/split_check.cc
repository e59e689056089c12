#include "lockstep/mocks/internal/checks/split_check.h"

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void SplitCheck::add(int rank, const PassObservation& pass) {
  for (const uint64_t row : std::set(pass.rows.begin(), pass.rows.end())) {
    (pass.training ? trained_ : validated_).emplace(row, rank);
  }
  if (pass.training && !first_step_) first_step_ = pass.first_step;
  if (!pass.training && pass.dataset) validation_sets_.insert(*pass.dataset);
}

std::optional<Finding> SplitCheck::finding() const {
  // An overlap on which the ranks agree, or that one rank has with itself, is the user's choice.
  if (validation_sets_.size() == 1) return std::nullopt;
  std::set<uint64_t> leaked;
  std::set<int> involved;
  for (const auto& [row, validator] : validated_) {
    for (auto [trainer, end] = trained_.equal_range(row); trainer != end; ++trainer) {
      if (trainer->second == validator) return std::nullopt;
      leaked.insert(row);
      involved.insert({validator, trainer->second});
    }
  }
  if (leaked.empty()) return std::nullopt;
  const std::vector<int> ranks(involved.begin(), involved.end());
  return Finding{
      "split_differs", ranks,
      fmt::format("The split differs between {}: from step {}, another rank trained on {} "
                  "of the validation samples. Seed the split the same on every rank.",
                  format_ranks(ranks), *first_step_, leaked.size())};
}

}  // namespace lockstep::test::internal
