// Runs some of a job's ranks without values for two steps. The first makes the optimizer's state,
// and the second is taped.
#pragma once

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/mocks/internal/dry/dry_host.h"

namespace lockstep::test::internal {

struct DryRank {
  int rank = 0;
  Tape tape;
  std::vector<MemoryPeak> gpus;
  std::set<std::string> readers;
  std::vector<Warning> warnings;
};

/// `fit` makes a Trainer with the callback, which ends it. `ranks` are in ascending order. Throws
/// Error with whatever a rank has thrown.
std::vector<DryRank> run_dry(const DryCluster& cluster, const std::vector<int>& ranks,
                             int64_t batches_per_step,
                             const std::function<void(const CallbackPtr&)>& fit);

}  // namespace lockstep::test::internal
