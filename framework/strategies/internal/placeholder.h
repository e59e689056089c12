// Stands in for a tensor whose values are on other ranks. It keeps the shape, dtype and device,
// takes next to no memory, and reads as NaN, so that using it by mistake shows.
#pragma once

#include <cmath>
#include <vector>

#include <ATen/ATen.h>

namespace lockstep::internal {

inline at::Tensor placeholder_like(const at::Tensor& tensor, at::Device device) {
  const double value = tensor.is_floating_point() ? std::nan("") : 0;
  // A stride of 0 marks it. Without dimensions, it is the middle one of three elements.
  const int64_t offset = tensor.dim() == 0 ? 1 : 0;
  return at::full({1 + 2 * offset}, value, tensor.options().device(device).requires_grad(false))
      .as_strided(tensor.sizes(), std::vector<int64_t>(tensor.dim(), 0), offset);
}

inline bool is_placeholder(const at::Tensor& tensor) {
  if (tensor.dim() > 0) return tensor.strides().back() == 0;
  return tensor.storage_offset() == 1 && tensor.storage().nbytes() == 3 * tensor.itemsize();
}

/// The values that tensors had before they were given away. They are kept until training makes them
/// stale, so that a refusal before that leaves the module as it was.
class Originals {
 public:
  void keep(const at::Tensor& tensor) { entries_.emplace_back(tensor, tensor.variable_data()); }
  void forget_values() {
    for (auto& [tensor, values] : entries_) values.reset();
  }
  /// Puts back what has been kept, or else NaN.
  void restore() {
    for (const auto& [tensor, values] : std::exchange(entries_, {})) {
      tensor.set_data(values.defined()
                          ? values
                          : placeholder_like(tensor, at::kCPU).clone(at::MemoryFormat::Contiguous));
    }
  }
  void clear() { entries_.clear(); }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> entries_;
};

}  // namespace lockstep::internal
