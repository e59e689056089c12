// Real GPUs under a made-up cluster. Its nodes take this machine's GPUs in order, or all share the
// first.
#pragma once

#include "lockstep/mocks/internal/rank/rank.h"

namespace lockstep::test::internal {

struct RealGpus {
  /// Those of the calling process, which must not be a rank.
  static RealGpus of_this_machine(bool shared);

  bool shared = false;
  int first = 0;       ///< Of the rank's node.
  Variables settings;  ///< The machine's own, of CUDA, NCCL and LibTorch.
};

/// Starts CUDA in a new process, with the GPUs that its launcher lets it see.
void claim_real_gpus(Rank& process, const RealGpus& gpus);

/// Brings the record's contexts and peak of memory up to date from CUDA.
void note_real_gpus(Rank& process);

/// What this process's tensors hold on all real GPUs. No other thread may be using those.
int64_t real_gpu_bytes();

}  // namespace lockstep::test::internal
