// An optimizer's state as plain values, laid out like PyTorch's Optimizer.state_dict():
//
//   {"type": "Adam", "state": {0: {"step": 3, "exp_avg": ...}}, "param_groups": [{"lr", "params"}]}
//
// LibTorch's own format keys parameters by address, and Python cannot read it. It serves only for
// optimizers with a save() of their own, under the key "archives".
#pragma once

#include <functional>
#include <map>
#include <optional>

#include <torch/optim/optimizer.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

enum class OptimizerOrigin {
  kLibTorch,  ///< SGD, Adam, AdamW, Adagrad or RMSprop, which treat every element alike.
  kDerived,   ///< From one of those, with a step or a save of its own.
  kForeign,
};

// These look through a ZeroRedundancyOptimizer.
OptimizerOrigin origin_of(const torch::optim::Optimizer& optimizer);
std::string class_of(const torch::optim::Optimizer& optimizer);

/// Its tensors are the optimizer's own, not copies.
State optimizer_state(const torch::optim::Optimizer& wrapper);

/// Throws CheckpointError unless `state` is of such an optimizer over such parameters.
void check_optimizer_state(const torch::optim::Optimizer& wrapper, const State& state);

/// A sentence for the user, if loading `state` may leave the optimizer without some of its own.
std::optional<std::string> what_is_not_restored(const torch::optim::Optimizer& optimizer,
                                                const State& state);

/// What one rank keeps of an optimizer whose parameters are divided among several.
struct OptimizerPart {
  int rank = 0;
  std::function<bool(const at::Tensor& parameter)> holds;  ///< By default all.
};

/// Copies each tensor to its parameter's device and dtype.
void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state,
                          const OptimizerPart& part = {});

/// On rank 0, the state of an optimizer of whose parameters each rank has stepped some. The others
/// get their own.
State gather_optimizer_state(const torch::optim::Optimizer& optimizer, const Communicator& ranks,
                             CallSite site);

std::map<int64_t, State> states_by_parameter(const State& state);
/// A copy of `state` with those in place of its own.
State with_states(const State& state, const std::map<int64_t, State>& states);

/// A copy of `state` with `change` applied to each field that is a tensor, and the number of its
/// parameter.
State map_optimizer_state(const State& state,
                          const std::function<at::Tensor(int64_t, const at::Tensor&)>& change);

/// If `state` has as many parameters as `dropped` has places, a copy without those that are true.
State without_parameters(const State& state, const std::vector<bool>& dropped);

/// Moves the state to the devices on which its parameters now are.
void follow_parameters(torch::optim::Optimizer& optimizer);

}  // namespace lockstep::internal
