// How a strategy takes over the forward pass of a Sequential.
#pragma once

#include "lockstep/framework/module/sequential.h"

namespace lockstep::internal {

class LayerRunner {
 public:
  virtual ~LayerRunner() = default;
  virtual at::Tensor run(Sequential& net, at::Tensor input) = 0;

 protected:
  /// Null gives the forward pass back.
  static void set_runner(Sequential& net, LayerRunner* runner) { net.runner_ = runner; }
  static at::Tensor run_layer(Sequential& net, size_t index, at::Tensor input) {
    return net.layers_[index].forward(std::move(input));
  }
};

}  // namespace lockstep::internal
