// How a logged value is gathered and where it is shown.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace lockstep {

enum class LogReduction { kMean, kSum, kMin, kMax };

struct LogOptions {
  /// By default a value is per step if logged during a training batch, and per epoch elsewhere. One
  /// that is both appears as "<name>_step" and "<name>_epoch" too.
  std::optional<bool> on_step;
  std::optional<bool> on_epoch;
  bool prog_bar = false;
  bool logger = true;
  LogReduction reduce_fx = LogReduction::kMean;
  /// By default an epoch's value covers all the ranks that logged its key, and a step's is this
  /// rank's own. If true, a training step's value covers all ranks too, and every rank must log it
  /// at the same point. If false, neither does.
  std::optional<bool> sync_dist;
  /// The same as sync_dist = false.
  bool rank_zero_only = false;
  /// The value's weight in a mean. By default the size of the current batch.
  std::optional<int64_t> batch_size;
};

using LoggedValues = std::map<std::string, double>;

}  // namespace lockstep
