// One state of a metric, and how its values from several ranks are combined.
#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/metrics/reduction.h"

namespace lockstep::internal {

/// A list state's items, or a tensor state's one tensor. After a resume on fewer ranks, a state
/// that counts_ranks() has those of ranks that are gone behind its own.
using StateValue = std::vector<at::Tensor>;

struct MetricState {
  std::string name;
  std::variant<Reduce, CustomReduction> reduction;
  at::Tensor initial;  ///< Undefined for a list. Never changed in place.
  bool persistent = false;
  StateValue value;

  bool is_list() const { return !initial.defined(); }
  bool reduces_by(Reduce how) const;
  /// Whether it is a tensor whose result depends on how many ranks there are.
  bool counts_ranks() const {
    return !is_list() && (reduces_by(Reduce::kMean) || reduces_by(Reduce::kNone));
  }
  StateValue fresh(at::Device device) const;
  /// The value in as few tensors as its reduction allows.
  StateValue compact() const;
  /// What these values of several ranks reduce to. A tensor state's result shares no memory.
  StateValue reduce(std::span<const StateValue> of_each_rank) const;
};

/// Each rank's first tensor, then each rank's second, and so on.
StateValue in_rank_order(std::span<const StateValue> of_each_rank);

/// Joins along the first dimension. Scalars count as one row, and tensors without rows as none,
/// whatever their dtype and shape. `name` is the state's, for errors.
at::Tensor concatenate(const std::string& name, const std::vector<at::Tensor>& tensors);

/// What each state reduces to over all ranks, in at most four collectives. The results may be on
/// any device.
std::vector<StateValue> reduce_across(const Communicator& ranks,
                                      std::span<const MetricState* const> states,
                                      std::string_view purpose, CallSite site);

}  // namespace lockstep::internal
