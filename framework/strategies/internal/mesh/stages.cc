#include "lockstep/framework/strategies/internal/mesh/stages.h"

#include <numeric>

#include <fmt/ranges.h>

#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

bool is_outermost(const FoundUnit& unit) { return unit.parent < 0; }

bool stands_in_a_list(const FoundUnit& unit) {
  const std::string name = unit.path.substr(unit.path.rfind('.') + 1);
  return is_outermost(unit) && name.find_first_not_of("0123456789") == std::string::npos;
}

}  // namespace

std::vector<int64_t> even_balance(int64_t layers, int64_t stages) {
  std::vector<int64_t> balance(stages, layers / stages);
  std::fill_n(balance.begin(), layers % stages, layers / stages + 1);
  return balance;
}

std::vector<int> assign_stages(const std::vector<FoundUnit>& units, int stages,
                               std::vector<int64_t> balance, std::string_view owner) {
  std::vector<int> stage_of(units.size());
  if (stages == 1 && balance.empty()) return stage_of;
  const auto counts =
      std::ranges::any_of(units, stands_in_a_list) ? stands_in_a_list : is_outermost;
  const int64_t layers = std::ranges::count_if(units, counts);
  if (layers == 0) {
    misconfigured(
        "The pipeline has {} stages, but {} has 0 units to put on them. Make its blocks "
        "lockstep::Units, or put them into a lockstep::Sequential.",
        stages, owner);
  }
  if (balance.empty() && layers < stages) {
    misconfigured(
        "The pipeline has a stage for each of {} devices, but {} has only {} layers. Each stage "
        "needs a unit.",
        stages, owner, layers);
  }
  if (balance.empty()) balance = even_balance(layers, stages);
  if (const int64_t sum = std::reduce(balance.begin(), balance.end()); sum != layers) {
    misconfigured("Pipeline balance {} sums to {}, but {} has {} layers.", balance, sum, owner,
                  layers);
  }
  int stage = 0;
  for (size_t i = 0; i < units.size(); ++i) {
    if (counts(units[i]) && balance[stage]-- == 0) --balance[++stage];
    stage_of[i] = stage;
  }
  return stage_of;
}

}  // namespace lockstep::internal
