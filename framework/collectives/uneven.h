// Gathers tensors that differ from rank to rank. Each function costs two collectives, and under
// NCCL only sizes reach the host.
//
//   const std::vector<torch::Tensor> each = all_gather_uneven(ranks, predictions);
//   const auto [tokens, shapes] = all_gather_padded(ranks, generated, /*padding=*/-1);
//
// Tensors may be empty or non-contiguous. A rank with no data, which knows neither dtype nor shape,
// gives an undefined tensor. Results are outside autograd, and on the device of the caller's first
// defined tensor or else on its rank's device.
#pragma once

#include <cstdint>
#include <source_location>
#include <string_view>
#include <vector>

#include "lockstep/framework/collectives/communicator.h"

namespace lockstep {

/// Every rank's tensor as it gave it, in rank order.
std::vector<at::Tensor> all_gather_uneven(const Communicator& ranks, const at::Tensor& tensor,
                                          std::string_view purpose = {},
                                          CallSite site = std::source_location::current());

/// Every rank's list, in rank order. The lists may differ in length and mix dtypes.
std::vector<std::vector<at::Tensor>> all_gather_lists(
    const Communicator& ranks, const std::vector<at::Tensor>& tensors,
    std::string_view purpose = {}, CallSite site = std::source_location::current());

struct Padded {
  /// Every rank's rows, with each later dimension padded at its end to the largest size. Undefined
  /// if no rank had data.
  at::Tensor values;
  /// The shape that each rank gave. Empty for a rank with no data.
  std::vector<std::vector<int64_t>> shapes;
};

/// Throws Error, on every rank, unless the tensors share a dtype and a number of dimensions above
/// 0.
Padded all_gather_padded(const Communicator& ranks, const at::Tensor& tensor,
                         const at::Scalar& padding = 0, std::string_view purpose = {},
                         CallSite site = std::source_location::current());

}  // namespace lockstep
