// Real GPUs under a made-up cluster. Its nodes take this machine's GPUs in order.
#pragma once

#include "lockstep/mocks/internal/rank/rank.h"

namespace lockstep::test::internal {

/// Starts CUDA in a new process, with the GPUs that its launcher lets it see. Its node's begin at
/// `first`.
void claim_real_gpus(Rank& process, int first);

/// Brings the record's contexts and memory figures up to date from CUDA.
void note_real_gpus(Rank& process);

}  // namespace lockstep::test::internal
