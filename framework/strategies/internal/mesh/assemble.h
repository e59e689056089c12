// Puts a whole tensor together from the ranks' parts, a few megabytes at a time.
#pragma once

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/part.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

// Every rank must call these. `values` must be defined, if only to give the dtype.

at::Tensor assemble_everywhere(const Part& part, const at::Tensor& values, at::Device device,
                               const Communicator& ranks, std::string_view purpose);

/// For a checkpoint: on rank 0's CPU, by fetch_or_defer.
at::Tensor assemble_on_rank_zero(const Part& part, const at::Tensor& values,
                                 const Communicator& ranks, std::string_view purpose);

}  // namespace lockstep::internal
