// Runs variations of a scenario in forked workers.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "lockstep/mocks/report/report.h"
#include "lockstep/scenarios/internal/forked_workers.h"
#include "lockstep/scenarios/internal/variations.h"

namespace lockstep::test::internal {

/// As much of a report as judging needs.
struct Trial {
  /// Of the first attempt that no signal ended, or else of the last.
  Outcome outcome = Outcome::kCompleted;
  std::string message;
  bool killed = false;
  int restarts = 0;          ///< Before that attempt.
  bool worker_died = false;  ///< Then nothing else is known.
  Outcome last_outcome = Outcome::kCompleted;
  int ranks = 0;
  int64_t steps = 0;
  std::vector<std::string> digests;  ///< Of each rank's parameters.
  /// The name and a digest of each of rank 0's parameters and buffers.
  std::vector<std::pair<std::string, uint64_t>> tensors;
  /// Their values, if those were asked for.
  Json values;
};

class Trials {
 public:
  /// `file` is the one that the variations pass for. With `only_last_attempt`, earlier ones may end
  /// in any way.
  Trials(std::string file, int workers, bool only_last_attempt);

  Trial observe(const Json& scenario, bool with_values = false);
  /// Runs variations 0 to `count` - 1, and shows them to `wanted` in order until it returns true.
  void search(int64_t count, const std::function<Json(int64_t)>& variation,
              const std::function<bool(int64_t, const Trial&)>& wanted);

 private:
  ForkedWorkers workers_;
};

}  // namespace lockstep::test::internal
