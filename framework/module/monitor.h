// Reads a logged value so that every rank gets the same one, and so takes the same decision.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "lockstep/framework/module/job.h"
#include "lockstep/framework/state/state.h"

namespace lockstep {

class Monitor {
 public:
  explicit Monitor(std::string key) : key_(std::move(key)) {}

  const std::string& key() const { return key_; }

  /// Rank 0's last value, or nothing if it has none. Every rank must call it. Warns once if the
  /// ranks' values differ. Throws MisconfigurationError if an epoch and its validation have passed
  /// without the key being logged.
  std::optional<double> latest(Job& job);
  /// The same, but nothing if the value has been returned before.
  std::optional<double> fresh(Job& job);

  void save(State& state) const;
  void load(const State& state);

 private:
  std::string key_;
  int64_t last_serial_ = 0;
  bool warned_ = false;
};

}  // namespace lockstep
