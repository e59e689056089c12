// What a scenario does to the ranks of an unmodified program.
#pragma once

#include <chrono>
#include <set>
#include <string>
#include <vector>

#include "lockstep/mocks/report/finding.h"

namespace lockstep::test::guests {

struct Fault {
  enum class Kind { kSignal, kThrow, kStall, kPartition };
  Kind kind = Kind::kSignal;
  int64_t step = 0;        ///< It comes at the next forward pass after so many optimizer steps.
  std::vector<int> ranks;  ///< Empty means all.
  int signal = 0;
  std::chrono::nanoseconds duration{};
  std::string name;
  std::string place;
};

/// Each strikes in one attempt only.
class Faults {
 public:
  explicit Faults(std::vector<Fault> faults = {})
      : faults_(std::move(faults)), fates_(faults_.size()) {}

  bool empty() const { return faults_.empty(); }
  void next_attempt() { ++attempt_; }
  /// Those that strike the rank now.
  std::vector<Fault> take(int rank, int64_t step);
  /// The finding `event_never_fired` for each that has struck no rank.
  std::vector<Finding> missed() const;

 private:
  struct Fate {
    int attempt = 0;
    std::set<int> struck;
  };

  std::vector<Fault> faults_;
  std::vector<Fate> fates_;
  int attempt_ = 0;
};

}  // namespace lockstep::test::guests
