// Gradient clipping that, unlike LibTorch's, never waits for the device.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

enum class ClipAlgorithm { kNorm, kValue };

/// The sum of the squares of the gradients, as a float64 scalar. Parameters without one count as 0.
at::Tensor squared_gradient_norm(const std::vector<at::Tensor>& parameters);

/// Scales the gradients so that their L2 norm, which is now `norm`, is at most `limit`.
void clip_gradient_norm(const std::vector<at::Tensor>& parameters, const at::Tensor& norm,
                        double limit);

void clip_gradient_values(const std::vector<at::Tensor>& parameters, double limit);

}  // namespace lockstep
