// What checkpoints and strategies do with a metric, and its users do not.
#pragma once

#include "lockstep/framework/metrics/accumulator.h"

namespace lockstep::internal {

struct MetricAccess {
  using Values = Accumulator::Values;

  /// As restore(), but where a state counts ranks, all but the first snapshot stay in it as ranks
  /// that see no more data, until the metric is reset.
  static void take_over(Accumulator& metric, const std::vector<State>& snapshots) {
    metric.take_over(snapshots);
  }

  /// For a strategy that runs copies of a module. From now on `original` gets the updates of
  /// `copy`, but not of the metrics registered in that, and must outlive it.
  static void set_original(Accumulator& copy, Accumulator& original) { copy.original_ = &original; }
  /// The one that gets the metric's updates: itself, unless it is such a copy.
  static const Accumulator& original(const Accumulator& metric) {
    return metric.original_ != nullptr ? *metric.original_ : metric;
  }
  static const Accumulator& original(Accumulator&& metric) = delete;

  /// The states as they are now. Lists' items are shared, since nothing changes them.
  static Values copy(const Accumulator& metric) {
    Values values;
    for (const auto& entry : metric.entries()) {
      StateValue& value = values.emplace_back(entry.state->value);
      if (!entry.state->is_list()) value.front() = value.front().clone();
    }
    return values;
  }

  static void swap(Accumulator& metric, Values& values) {
    metric.set_values(std::exchange(values, metric.values()));
  }
};

}  // namespace lockstep::internal
