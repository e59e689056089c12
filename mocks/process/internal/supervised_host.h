// The life of a real process under a supervisor.
#pragma once

#include "lockstep/framework/host/internal/spawn_messages.h"
#include "lockstep/mocks/internal/rank/rank_files.h"
#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/real_gpus.h"
#include "lockstep/mocks/process/mode.h"

namespace lockstep::test::internal {

/// With its environment, the seed of its CPU generator and its node's GPUs, all that it must know.
struct Briefing {
  RunMode mode = RunMode::kProcess;
  RankSetup setup;
  Surroundings surroundings;
  RealGpus real_gpus;                                        ///< In gpu mode.
  std::optional<lockstep::internal::Assignment> assignment;  ///< Of a spawned worker.
};

/// Runs `program` as a rank whose stand-in is at the other end of `channel`. Signals are left to
/// `real_host`.
void run_supervised(const Briefing& briefing, std::shared_ptr<GpuNode> node, Channel& channel,
                    Host& real_host, const std::function<void()>& program);

}  // namespace lockstep::test::internal
