// The Llama-style model of a scenario's `model.transformer`, with Hugging Face's parameter names.
#pragma once

#include <torch/nn/module.h>

#include "lockstep/framework/layers/recompute.h"
#include "lockstep/scenarios/internal/transformer_shape.h"

namespace lockstep::test::internal {

/// Registers "model" and "lm_head" in `owner`, and returns the function from rows of token ids to
/// this rank's columns of the logits.
std::function<at::Tensor(const at::Tensor&)> add_transformer(torch::nn::Module& owner,
                                                             const TransformerShape& shape,
                                                             Recompute recompute);

}  // namespace lockstep::test::internal
