// Starts a real process for each simulated one, and notices when one speaks, dies or stays silent.
#pragma once

#include "lockstep/mocks/process/internal/real_gpus.h"
#include "lockstep/mocks/process/internal/stand_in.h"
#include "lockstep/mocks/process/mode.h"

namespace lockstep::test::internal {

/// For one attempt of a job.
class Supervisor {
 public:
  Supervisor(RunMode mode, RealGpus real_gpus, std::chrono::milliseconds watchdog)
      : mode_(mode), real_gpus_(std::move(real_gpus)), watchdog_(watchdog) {}
  ~Supervisor();

  /// Forks the calling simulated process, and serves the fork until `program` has ended in it.
  void stand_in_for(const std::function<void()>& program);
  /// The next frame from a real process, or nothing if it has exited with 0. Others run meanwhile.
  /// If it dies or stays silent, so does its stand-in.
  std::optional<std::string> listen(StandIn& stand_in);
  StandIn& stand_in_of(const ProcessRecord& record) { return *stand_ins_.at(record.index); }

  std::map<int, std::vector<SimulatedProcess*>> connected;  ///< By group.

 private:
  /// Wakes the stand-ins whose processes have spoken, or have been silent for too long.
  void wait_for_processes();
  void note_death(StandIn& stand_in);

  const RunMode mode_;
  const RealGpus real_gpus_;
  const std::chrono::milliseconds watchdog_;
  Host& real_host_ = current_host();
  /// A process that has ended its program stays until the job has, so that no connection closes
  /// under a slower rank.
  std::map<int, std::unique_ptr<StandIn>> stand_ins_;
};

}  // namespace lockstep::test::internal
