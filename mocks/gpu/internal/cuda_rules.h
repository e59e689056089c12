// Where an operator behaves differently on CUDA than its CPU kernel does, values aside.
#pragma once

#include <span>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

namespace lockstep::test::gpu_internal {

/// Whether LibTorch's CUDA build has a kernel for an operator that has one for the CPU.
bool exists_on_cuda(const c10::FunctionSchema& schema);

/// Whether an input may be a zero-dimensional CPU tensor.
bool accepts_cpu_scalars(const c10::FunctionSchema& schema);

/// Whether `argument` may hold CPU tensors of any shape, as the indices of `index` may.
bool accepts_cpu_tensors(const c10::FunctionSchema& schema, const c10::Argument& argument);

/// Whether it is a product of matrices or vectors, which cuBLAS computes.
bool uses_blas(const c10::FunctionSchema& schema);

/// Tells from its arguments whether a call makes the host wait for the GPU.
using SynchronizationRule = bool (*)(std::span<const c10::IValue> arguments);

/// Null for an operator that never does.
SynchronizationRule synchronization_rule(const c10::OperatorHandle& op);

}  // namespace lockstep::test::gpu_internal
