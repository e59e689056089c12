// What the Trainer makes sure of in the optimizers that a module has configured.
#pragma once

#include "lockstep/framework/trainer/internal/setup.h"

namespace lockstep::internal {

/// For each parameter that an optimizer was given, whether it had been given it before.
using Repeats = std::vector<bool>;

/// Leaves each parameter once in each optimizer. LibTorch's parameters() lists a layer for every
/// name that it has, and its optimizers would step it as often. Throws MisconfigurationError for
/// one that is in two groups.
std::vector<Repeats> drop_repeated_parameters(const Module& module, const Optimizers& optimizers);

/// Throws MisconfigurationError if an optimizer trains a tensor that the replicas would not keep
/// alike. With one copy of the module, only checkpoints lack it, which is warned of.
void check_trained_tensors(const Module& module, const Optimizers& optimizers, const Setup& setup);

}  // namespace lockstep::internal
