// The metric objects that a module has logged. They are known by their path in the module, so that
// a rank that had no batch, and so logged nothing, can still take part in computing them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/module/internal/running_totals.h"

namespace lockstep {

class Accumulator;

namespace internal {

/// By path, so that a metric comes before those that are registered in it.
using Metrics = std::map<std::string, std::shared_ptr<Accumulator>>;
Metrics metrics_in(const torch::nn::Module& module);
/// Those that are not registered in another.
Metrics outermost_metrics_in(const torch::nn::Module& module);

/// Gives every metric in a module these ranks for a scope.
class ScopedMetricRanks {
 public:
  ScopedMetricRanks(const torch::nn::Module& module, const Communicator& ranks);
  ScopedMetricRanks(const ScopedMetricRanks&) = delete;
  ScopedMetricRanks& operator=(const ScopedMetricRanks&) = delete;
  ~ScopedMetricRanks();

 private:
  std::vector<std::pair<std::shared_ptr<Accumulator>, Communicator>> previous_;
};

class MetricLog {
 public:
  /// Where a metric is logged.
  struct Place {
    bool evaluating = false;
    std::string name;
    std::string key_suffix;

    auto operator<=>(const Place&) const = default;
  };

  void add(const torch::nn::Module& module, const Accumulator& metric, const Place& place,
           const LogOptions& options);

  /// The values of what any rank has logged in this loop since the last call. Every rank must call
  /// it.
  std::vector<RunningTotals::Result> compute(const torch::nn::Module& module, bool evaluating,
                                             const Communicator& ranks);
  /// Resets and forgets what this loop has logged.
  void reset(const torch::nn::Module& module, bool evaluating);

  /// Takes an unfinished epoch out of the module, which another Trainer may get next, and puts it
  /// back.
  void suspend(const torch::nn::Module& module);
  void resume(const torch::nn::Module& module);

  /// This rank's states of all the module's metrics, logged or not.
  State state_dict(const torch::nn::Module& module) const;
  /// Continues from the state_dict() of any number of ranks.
  void restore(const torch::nn::Module& module, const std::vector<State>& ranks);

 private:
  struct Entry {
    std::string path;
    KeySettings settings;
    bool due = true;  ///< Logged since it was last computed.
    const Accumulator* last =
        nullptr;  ///< Only compared, to spare each step the search for `path`.
  };

  static State encode(const Place& place, const Entry& entry);
  /// Adds an entry that another rank, or an earlier run, has made.
  void adopt(const State& encoded);
  void agree_on_what_is_due(bool evaluating, const Communicator& ranks);

  std::map<Place, Entry> entries_;
  std::map<std::string, State> suspended_;  ///< Snapshots, by path.
};

}  // namespace internal
}  // namespace lockstep
