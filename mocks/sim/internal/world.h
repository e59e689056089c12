// What the processes of one simulated attempt share.
#pragma once

#include "lockstep/mocks/internal/judge/judge.h"
#include "lockstep/mocks/internal/rank/rank_files.h"
#include "lockstep/mocks/sim/internal/scheduler.h"

namespace lockstep::test::internal {

class SimulatedProcess;

struct World {
  const Cluster& cluster;
  const Launch& launch;
  const std::function<void()>& program;
  const uint64_t seed;
  const Surroundings surroundings;
  const bool has_checks;
  const bool keeps_timeline;
  Scheduler scheduler;
  Judge judge;
  std::vector<std::shared_ptr<GpuNode>> gpus;  ///< By node.
  std::vector<std::unique_ptr<SimulatedProcess>> processes;
  Time last_stamp{};  ///< Of the latest entry in any lane.
  std::vector<std::vector<std::string>> commands;
  std::vector<Assertion> assertions;                ///< That have failed.
  std::pair<std::string, at::Tensor> made_for_all;  ///< The last of Host::same_on_every_rank.
};

}  // namespace lockstep::test::internal
