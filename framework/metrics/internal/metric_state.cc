#include "lockstep/framework/metrics/internal/metric_state.h"

#include <algorithm>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/collectives/uneven.h"

namespace lockstep::internal {
namespace {

[[noreturn]] void refuse_shapes(const std::string& name, at::IntArrayRef one,
                                at::IntArrayRef other) {
  throw MetricError(fmt::format("The state \"{}\" cannot combine shapes {} and {}.", name,
                                one.vec(), other.vec()));
}

// A state may start as a scalar and grow by broadcasting, which it has not done on an idle rank.
at::Tensor stack(const std::string& name, const std::vector<at::Tensor>& tensors) {
  const at::Tensor& widest = *std::ranges::max_element(tensors, {}, &at::Tensor::dim);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() > 0 && tensor.sizes() != widest.sizes()) {
      refuse_shapes(name, widest.sizes(), tensor.sizes());
    }
  }
  return at::stack(at::broadcast_tensors(tensors));
}

// Gathering holds a copy per rank, which is too much for the likes of a confusion matrix. The
// choice rests on the declaration alone, so that all ranks make the same one.
bool is_large_sum(const MetricState& state) {
  constexpr int64_t kMostGathered = 256;
  return state.reduces_by(Reduce::kSum) && state.initial.numel() > kMostGathered &&
         !state.initial.is_complex();
}

// Fills the results of the large sums that travel as `dtype`.
void all_reduce_large_sums(const Communicator& ranks, std::span<const MetricState* const> states,
                           at::ScalarType dtype, std::vector<StateValue>& results,
                           std::string_view purpose, CallSite site) {
  std::vector<size_t> members;
  std::vector<at::Tensor> flat;
  for (size_t i = 0; i < states.size(); ++i) {
    const MetricState& state = *states[i];
    if (!is_large_sum(state) || state.initial.is_floating_point() != (dtype == at::kDouble))
      continue;
    const at::Tensor& tensor = state.value.front();
    if (tensor.sizes() != state.initial.sizes() || tensor.dtype() != state.initial.dtype()) {
      throw MetricError(
          fmt::format("The state \"{}\" must keep the shape, {}, and the dtype it began with.",
                      state.name, state.initial.sizes().vec()));
    }
    members.push_back(i);
    flat.push_back(tensor.flatten().to(ranks.transport_device(), dtype));
  }
  if (members.empty()) return;
  const at::Tensor totals = at::cat(flat);
  ranks.all_reduce(totals, Communicator::Op::SUM, purpose, site);
  int64_t offset = 0;
  for (const size_t i : members) {
    const at::Tensor& initial = states[i]->initial;
    const at::Tensor total = totals.narrow(0, offset, initial.numel()).view(initial.sizes());
    results[i] = {dtype == at::kDouble ? total.to(initial.scalar_type()) : total};
    offset += initial.numel();
  }
}

}  // namespace

StateValue in_rank_order(std::span<const StateValue> of_each_rank) {
  StateValue all;
  for (size_t i = 0;; ++i) {
    const size_t before = all.size();
    for (const StateValue& each : of_each_rank) {
      if (i < each.size()) all.push_back(each[i]);
    }
    if (all.size() == before) return all;
  }
}

at::Tensor concatenate(const std::string& name, const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> rows;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() > 0 && tensor.size(0) == 0) continue;
    rows.push_back(at::atleast_1d(tensor));
    if (rows.back().sizes().slice(1) != rows.front().sizes().slice(1)) {
      refuse_shapes(name, rows.front().sizes(), rows.back().sizes());
    }
  }
  return rows.empty() ? tensors.front().clone() : at::cat(rows);
}

bool MetricState::reduces_by(Reduce how) const {
  const auto* own = std::get_if<Reduce>(&reduction);
  return own != nullptr && *own == how;
}

StateValue MetricState::fresh(at::Device device) const {
  if (is_list()) return {};
  return {initial.to(device, initial.scalar_type(), /*non_blocking=*/false, /*copy=*/true)};
}

StateValue MetricState::compact() const {
  if (value.size() < 2 || !is_list() || reduces_by(Reduce::kNone)) return value;
  return {concatenate(name, value)};
}

StateValue MetricState::reduce(std::span<const StateValue> of_each_rank) const {
  const auto* custom = std::get_if<CustomReduction>(&reduction);
  std::vector<at::Tensor> all = is_list() ? StateValue() : in_rank_order(of_each_rank);
  for (const StateValue& each : of_each_rank) {
    if (!is_list()) break;
    if (custom != nullptr && !each.empty()) {
      all.push_back(concatenate(name, each));
    } else {
      all.insert(all.end(), each.begin(), each.end());
    }
  }
  if (all.empty()) return {};
  if (custom != nullptr) return {(*custom)(all).clone()};
  switch (std::get<Reduce>(reduction)) {
    case Reduce::kSum:
      return {stack(name, all).sum(0)};
    case Reduce::kMean: {
      const at::Tensor rows = stack(name, all);
      const bool whole_numbers = at::isIntegralType(rows.scalar_type(), /*includeBool=*/true);
      return {(whole_numbers ? rows.to(at::kDouble) : rows).mean(0)};
    }
    case Reduce::kMin:
      return {stack(name, all).amin(0)};
    case Reduce::kMax:
      return {stack(name, all).amax(0)};
    case Reduce::kCat:
      return {concatenate(name, all)};
    case Reduce::kNone:
      break;
  }
  return is_list() ? all : StateValue{stack(name, all)};
}

std::vector<StateValue> reduce_across(const Communicator& ranks,
                                      std::span<const MetricState* const> states,
                                      std::string_view purpose, CallSite site) {
  std::vector<StateValue> results(states.size());
  if (ranks.world_size() == 1) {
    for (size_t i = 0; i < states.size(); ++i)
      results[i] = states[i]->reduce({&states[i]->value, 1});
    return results;
  }

  // An undefined tensor ends each state, so that an empty list takes part like any other.
  std::vector<at::Tensor> own;
  for (const MetricState* state : states) {
    if (!is_large_sum(*state)) std::ranges::copy(state->compact(), std::back_inserter(own));
    own.emplace_back();
  }
  const auto lists = all_gather_lists(ranks, std::exchange(own, {}), purpose, site);
  std::vector<std::vector<StateValue>> by_state(states.size(),
                                                std::vector<StateValue>(lists.size()));
  for (size_t rank = 0; rank < lists.size(); ++rank) {
    const size_t count = std::ranges::count(lists[rank], false, &at::Tensor::defined);
    if (count != states.size()) {
      throw MetricError(fmt::format(
          "Rank {} syncs a metric of {} states, and rank {} one of {}. Compute the same "
          "metrics in the same order on every rank.",
          ranks.rank(), states.size(), rank, count));
    }
    size_t i = 0;
    for (const at::Tensor& tensor : lists[rank]) {
      if (tensor.defined()) {
        by_state[i][rank].push_back(tensor);
      } else {
        ++i;
      }
    }
  }
  for (size_t i = 0; i < states.size(); ++i) results[i] = states[i]->reduce(by_state[i]);
  for (const at::ScalarType dtype : {at::kLong, at::kDouble}) {
    all_reduce_large_sums(ranks, states, dtype, results, purpose, site);
  }
  return results;
}

}  // namespace lockstep::internal
