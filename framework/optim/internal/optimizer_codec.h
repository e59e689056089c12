// What Lockstep knows of LibTorch's own optimizers: the fields of their state, and whether an
// object really behaves as one of them.
#pragma once

#include <string>
#include <typeinfo>

#include <torch/optim/optimizer.h>

#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

struct OptimizerCodec {
  using ParamState = torch::optim::OptimizerParamState;

  std::string type;  ///< The LibTorch optimizer that it is or derives from, or else its own class.
  /// These three are null for an optimizer that is not derived from one of LibTorch's.
  const std::type_info* state_type = nullptr;
  State (*save)(ParamState&) = nullptr;
  std::unique_ptr<ParamState> (*load)(const State&, const at::Tensor& parameter) = nullptr;
  bool own_step = true;  ///< Its class overrides step.
  bool own_save = true;
};

OptimizerCodec codec_of(const torch::optim::Optimizer& optimizer);

}  // namespace lockstep::internal
