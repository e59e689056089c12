// Stands in for a tensor whose values are on other ranks. It keeps the shape, dtype and device,
// takes next to no memory, and reads as NaN, so that using it by mistake shows.
#pragma once

#include <cmath>
#include <vector>

#include <ATen/ATen.h>

namespace lockstep::internal {

inline at::Tensor placeholder(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device) {
  const double value = at::isFloatingType(dtype) ? std::nan("") : 0;
  // A stride of 0 marks it. Without dimensions, it is the middle one of three elements.
  const int64_t offset = sizes.empty() ? 1 : 0;
  return at::full({1 + 2 * offset}, value, at::dtype(dtype).device(device))
      .as_strided(sizes, std::vector<int64_t>(sizes.size(), 0), offset);
}

inline bool is_placeholder(const at::Tensor& tensor) {
  if (tensor.dim() > 0) return tensor.strides().back() == 0;
  return tensor.storage_offset() == 1 && tensor.storage().nbytes() == 3 * tensor.itemsize();
}

}  // namespace lockstep::internal
