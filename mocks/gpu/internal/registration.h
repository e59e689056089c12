// Plugs virtual GPUs into LibTorch, in the places that its CUDA library would fill.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace torch {
class Library;
}  // namespace torch

namespace lockstep::test::gpu_internal {

/// Registers everything on the first call. Returns false, having done nothing, if the program links
/// the real CUDA library.
bool register_virtual_gpus();

/// For a kernel that is written here and needs values. A dry run takes its place.
void register_kernel(torch::Library& aten, const char* name, c10::KernelFunction kernel);
template <typename Function>
void register_function(torch::Library& aten, const char* name, Function function) {
  register_kernel(aten, name, c10::KernelFunction::makeFromUnboxedFunction(function));
}

// Its parts, in the order in which it calls them. Each library is for aten's CUDA key.

/// The device guard, the hooks and the allocator.
void register_runtime();
/// Operators that create, view and resize memory.
void register_storage_kernels(torch::Library& aten);
/// Copying, within a GPU, between two, and to and from the host.
void register_copy_kernel(torch::Library& aten);
/// Operators, and forms of operators, that LibTorch calls only for CUDA tensors.
void register_cuda_only_kernels(torch::Library& aten);
/// The fused kernels of scaled_dot_product_attention.
void register_attention(torch::Library& aten);
/// The steps of a batch normalization that spans ranks.
void register_batch_norm_steps(torch::Library& aten);
/// The CPU kernel of every operator that has no CUDA kernel by now, for sparse tensors too.
void register_cpu_fallback(torch::Library& aten);

}  // namespace lockstep::test::gpu_internal
