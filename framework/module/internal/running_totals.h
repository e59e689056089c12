// Sums up the values logged during an epoch, on their device, and reduces them across ranks.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/module/log_options.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

/// How the values of one key are combined and shown.
struct KeySettings {
  LogReduction reduction = LogReduction::kMean;
  bool synced = true;
  bool prog_bar = false;
  bool logger = true;
  bool also_per_step = false;

  bool operator==(const KeySettings&) const = default;
};

class RunningTotals {
 public:
  struct Result {
    std::string key;
    double value = 0;
    KeySettings settings;
  };

  /// `value` is a float64 scalar that nothing else changes.
  void add(const std::string& key, const at::Tensor& value, double weight,
           const KeySettings& settings);

  /// Every rank must call it. Ranks may have logged different keys, or none.
  std::vector<Result> reduce(const Communicator& ranks) const;

  State state_dict() const;
  /// Adds what `state` holds to what is here.
  void merge(const State& state);
  void move_to_cpu();

  struct Entry {
    KeySettings settings;
    at::Tensor total;
    double weight = 0;
  };
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  void merge(const std::string& key, Entry entry);
  std::map<std::string, KeySettings> synced_keys_of_all(const Communicator& ranks) const;

  std::map<std::string, Entry> entries_;
};

}  // namespace lockstep::internal
