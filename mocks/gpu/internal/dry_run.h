// Takes the place of memory and kernels in a process whose GPU tensors have shapes and no values.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "lockstep/mocks/gpu/internal/order.h"

namespace lockstep::test::gpu_internal {

class Context;

class DryRun : public OrderWatch {
 public:
  virtual c10::DataPtr allocate(Context& context, size_t bytes) = 0;
  /// Any operator that would read or write values, but for `copy_`.
  virtual void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
  virtual void copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) = 0;
};

}  // namespace lockstep::test::gpu_internal
