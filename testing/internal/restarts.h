// Decides whether a job that has ended starts again, and who starts it.
#pragma once

#include <chrono>

#include "lockstep/mocks/launchers/launcher.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::internal {

/// torchrun's agents restart their workers as often as --max-restarts says, within the job's
/// allocation and its time limit. Beyond that the whole job is launched again.
class Restarts {
 public:
  /// The processes of the next attempt. Throws as test::launch does.
  Launch launch(const Launcher& launcher, const Cluster& cluster);
  /// Counts a restart if one is to follow `attempt`. `limit` is RunOptions::restarts.
  bool follow(const Report& attempt, int limit);

  int count() const { return count_; }
  /// How much of its time limit the job has used.
  std::chrono::nanoseconds elapsed() const { return elapsed_; }

 private:
  int count_ = 0;
  int of_job_ = 0;
  int by_agents_ = 0;
  int agents_limit_ = 0;
  std::chrono::nanoseconds elapsed_{};
  std::optional<TimeLimit> time_limit_;
};

}  // namespace lockstep::test::internal
