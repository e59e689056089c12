#include "lockstep/framework/data/dataset.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"

namespace lockstep {

TensorDataset::TensorDataset(Batch tensors) : tensors_(std::move(tensors)) {
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.dim() == 0 || tensor.size(0) != tensors_.size()) {
      throw MisconfigurationError(
          fmt::format("The dataset has {} samples, but its tensor \"{}\" has shape {}.",
                      tensors_.size(), name, tensor.sizes().vec()));
    }
  }
}

Batch TensorDataset::get(std::span<const int64_t> indices) {
  const at::Tensor rows = at::empty({std::ssize(indices)}, at::kLong);
  std::ranges::copy(indices, rows.mutable_data_ptr<int64_t>());
  return tensors_.map(
      [&](const at::Tensor& tensor) { return tensor.index_select(0, rows.to(tensor.device())); });
}

}  // namespace lockstep
