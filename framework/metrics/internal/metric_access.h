// What checkpoints do with a metric, and its users do not.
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
