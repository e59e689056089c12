// Layers that run one after another, each from one tensor to one tensor. Each is a unit, which a
// strategy may gather, recompute or put on a pipeline stage.
//
//   auto net = register_module("net", std::make_shared<lockstep::Sequential>(
//       torch::nn::Linear(32, 32), torch::nn::ReLU(), torch::nn::Linear(32, 2)));
//   net->forward(x);
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/modules/container/any.h>

#include "lockstep/framework/layers/internal/unit_call.h"

namespace lockstep {

/// Its layers are named by position, so parameters read "0.weight", as in torch.nn.Sequential.
class Sequential : public torch::nn::Module, public internal::HasUnits {
 public:
  Sequential() = default;
  template <typename First, typename... Rest>
    requires(!std::is_same_v<First, Sequential>)
  explicit Sequential(First first, Rest... rest) {
    push_back(std::move(first));
    (push_back(std::move(rest)), ...);
  }

  /// Takes a module holder such as torch::nn::Linear, or a shared pointer to a module.
  template <typename Layer>
  void push_back(Layer&& layer) {
    const auto& added = layers_.emplace_back(std::forward<Layer>(layer));
    register_module(std::to_string(layers_.size() - 1), added.ptr());
    unit_slots.emplace_back();
  }

  size_t size() const { return layers_.size(); }
  torch::nn::Module& operator[](size_t index) const { return *layers_.at(index).ptr(); }

  at::Tensor forward(at::Tensor input);

  /// Works if the layers can be cloned, as those of torch::nn can.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override {
    auto copy = std::make_shared<Sequential>();
    for (const torch::nn::AnyModule& layer : layers_) copy->push_back(layer.clone(device));
    return copy;
  }

 private:
  std::vector<torch::nn::AnyModule> layers_;
};

}  // namespace lockstep
