#include "lockstep/framework/module/sequential.h"

#include "lockstep/framework/module/internal/layer_runner.h"

namespace lockstep {

at::Tensor Sequential::forward(at::Tensor input) {
  if (runner_ != nullptr) return runner_->run(*this, std::move(input));
  for (torch::nn::AnyModule& layer : layers_) input = layer.forward(std::move(input));
  return input;
}

}  // namespace lockstep
