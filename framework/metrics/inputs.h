// The arguments of one update of a metric.
//
//   const auto [preds, target] = inputs.take<2>();
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <initializer_list>
#include <type_traits>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/SmallVector.h>
#include <fmt/format.h>

#include "lockstep/framework/metrics/reduction.h"

namespace lockstep {

/// A tensor, or a number, which becomes an int64 or float64 scalar on the CPU.
template <typename T>
concept MetricInput = std::same_as<T, at::Tensor> || std::is_arithmetic_v<T>;

/// Tensors outside autograd.
class MetricInputs {
 public:
  template <MetricInput... Inputs>
  explicit MetricInputs(const Inputs&... inputs) : tensors_{as_tensor(inputs)...} {}
  explicit MetricInputs(at::TensorList tensors) {
    for (const at::Tensor& tensor : tensors) tensors_.push_back(as_tensor(tensor));
  }

  at::TensorList all() const { return tensors_; }

  /// Throws MetricError unless there are exactly this many.
  template <size_t kCount>
  std::array<at::Tensor, kCount> take() const {
    if (tensors_.size() != kCount) {
      throw MetricError(fmt::format("Expected {} input{}, but got {}.", kCount,
                                    kCount == 1 ? "" : "s", tensors_.size()));
    }
    std::array<at::Tensor, kCount> tensors;
    std::ranges::copy(tensors_, tensors.begin());
    return tensors;
  }

 private:
  static at::Tensor as_tensor(const at::Tensor& tensor) {
    return tensor.defined() && tensor.requires_grad() ? tensor.detach() : tensor;
  }
  template <typename Number>
  static at::Tensor as_tensor(Number number) {
    return at::scalar_tensor(number, std::is_integral_v<Number> ? at::kLong : at::kDouble);
  }

  c10::SmallVector<at::Tensor, 3> tensors_;
};

}  // namespace lockstep
