// What the processes of one simulated attempt share.
#pragma once

#include <list>

#include "lockstep/mocks/internal/judge/judge.h"
#include "lockstep/mocks/internal/rank/rank_files.h"
#include "lockstep/mocks/sim/internal/scheduler.h"

namespace lockstep::test::internal {

class SimulatedProcess;

/// Calls that have met, but whose streams have earlier work to do.
struct HeldMatch {
  const Group* group;
  Match match;
  int obstacles = 0;
};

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
  std::list<HeldMatch> held_matches;
  bool has_deaths = false;
  int watching_for_deaths = 0;  ///< How many processes wait in a way that would notice one.
  bool came_too_late = false;   ///< Some calls met only after NCCL's watchdog would have ended one.
  Time last_stamp{};            ///< Of the latest entry in any lane.
  std::vector<std::vector<std::string>> commands;
  std::vector<Assertion> assertions;                ///< That have failed.
  std::pair<std::string, at::Tensor> made_for_all;  ///< The last of Host::same_on_every_rank.
};

}  // namespace lockstep::test::internal
