// Trades arithmetic for memory: a unit drops its activations, and runs again in the backward pass.
//
//   lockstep::recompute(*model->layers, lockstep::Recompute::kFull);
#pragma once

#include <torch/nn/module.h>

namespace lockstep {

enum class Recompute {
  kNone,
  kSelective,  ///< Keeps the results of fused attention, and of every other product or convolution.
  kFull,       ///< Keeps only the unit's arguments.
};

/// Applies to the outermost units in `module`, or to itself if it is one. The second run draws the
/// same random numbers and leaves the unit's buffers as they are. Throws MisconfigurationError if
/// there is no unit.
void recompute(torch::nn::Module& module, Recompute how);

}  // namespace lockstep
