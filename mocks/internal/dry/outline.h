// What a call of an operator gives and costs, worked out from the shapes of its arguments.
#pragma once

#include <span>

#include <ATen/core/dispatch/Dispatcher.h>

#include "lockstep/mocks/internal/dry/tape.h"

namespace lockstep::test::internal {

struct CallOutline {
  struct Argument {
    at::Tensor stand_in;  ///< A meta tensor as the call has left it, or the CPU tensor itself.
    int64_t read_bytes = 0;
    int64_t written_bytes = 0;
    bool is_written = false;
  };

  std::vector<Argument> tensors;  ///< Of the arguments, in their order, with the undefined ones.
  torch::jit::Stack results;      ///< With meta tensors in place of those on a GPU.
  KernelWork work;
  bool is_fusable = false;
  bool uses_blas = false;
};

/// Throws c10::NotImplementedError if nothing says what shapes the operator gives, and c10::Error
/// for arguments that do not fit.
CallOutline outline_of(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

/// Those that are in memory: an expanded dimension counts once.
int64_t distinct_bytes(const at::Tensor& tensor);

}  // namespace lockstep::test::internal
