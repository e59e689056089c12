// An optimizer's state as plain values, laid out like PyTorch's Optimizer.state_dict():
//
//   {"type": "Adam", "state": {0: {"step": 3, "exp_avg": ...}}, "param_groups": [{"lr", "params"}]}
//
// LibTorch's own format keys parameters by address, and Python cannot read it. It serves only for
// optimizers whose state this file does not know, under the key "archives".
#pragma once

#include <functional>
#include <optional>

#include <torch/optim/optimizer.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

/// Its tensors are the optimizer's own, not copies.
State optimizer_state(const torch::optim::Optimizer& optimizer);

/// Throws CheckpointError unless `state` is of such an optimizer over such parameters.
void check_optimizer_state(const torch::optim::Optimizer& optimizer, const State& state);

/// Copies each tensor to its parameter's device and dtype. With `wanted`, only the state of the
/// parameters with those numbers is kept.
void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state,
                          const std::function<bool(int64_t)>& wanted = nullptr);

/// On rank 0, the state of an optimizer of whose parameters each rank has stepped some.
State gather_optimizer_state(const torch::optim::Optimizer& optimizer, const Communicator& ranks,
                             CallSite site);

/// A copy of `state` with `change` applied to each tensor, and the number of its parameter. Returns
/// nothing for an optimizer whose state is an archive.
std::optional<State> map_optimizer_state(
    const State& state, const std::function<at::Tensor(int64_t, const at::Tensor&)>& change);

/// Moves the state to the devices on which its parameters now are.
void follow_parameters(torch::optim::Optimizer& optimizer);

}  // namespace lockstep::internal
