// Real GPUs under a made-up cluster. Its nodes take this machine's GPUs in order.
#pragma once

#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

/// Starts CUDA in a newly forked process, with the GPUs that its launcher lets it see.
void claim_real_gpus(Process& process);

/// Brings the record's contexts and memory figures up to date from CUDA.
void note_real_gpus(Process& process);

}  // namespace lockstep::test::internal
