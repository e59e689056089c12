// An optimizer's state as plain values, laid out like PyTorch's Optimizer.state_dict():
//
//   {"type": "Adam", "state": {0: {"step": 3, "exp_avg": ...}}, "param_groups": [{"lr", "params"}]}
//
// LibTorch's own format keys parameters by address, and Python cannot read it. It serves only for
// optimizers whose state this file does not know, under the key "archive".
#pragma once

#include <torch/optim/optimizer.h>

#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

/// Its tensors are the optimizer's own, not copies.
State optimizer_state(const torch::optim::Optimizer& optimizer);

/// Throws CheckpointError unless `state` is of such an optimizer over such parameters.
void check_optimizer_state(const torch::optim::Optimizer& optimizer, const State& state);

/// Copies each tensor to its parameter's device and dtype.
void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state);

/// Moves the state to the devices on which its parameters now are.
void follow_parameters(torch::optim::Optimizer& optimizer);

}  // namespace lockstep::internal
