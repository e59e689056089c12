// A batch that runs in parts, on several GPUs or as microbatches, and the loss of them all.
#pragma once

#include <span>

#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

/// Of a batch, or of a part of one.
struct Loss {
  at::Tensor mean;    ///< Undefined if the step returned none.
  at::Tensor tokens;  ///< Undefined unless the step has counted them.
};

/// As equal as can be. A tensor without a row for each sample goes whole to every part.
Batch part_of(const Batch& batch, int64_t index, int64_t parts);
double share_of(const Batch& part, const Batch& batch);

/// With the tokens that the module has counted since the last call. A mean over none is 0.
Loss take_loss(Module& module, const at::Tensor& mean);
void give_tokens(Module& module, const at::Tensor& tokens);

/// The mean of the parts, by their tokens or else by their shares. They must be on one device.
Loss join_losses(std::span<const std::pair<Loss, double>> parts);

[[noreturn]] void throw_uncounted_tokens();

}  // namespace lockstep::internal
