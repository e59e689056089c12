// Operators that create, view and resize the memory of virtual GPUs.

#include <optional>
#include <utility>

#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/core/Tensor.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace {

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

Context& context_for_new_tensor(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return visible_context(device.value_or(c10::kCUDA).index());
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  const ScopedBinding binding(context_for_new_tensor(device, pin_memory));
  return at::detail::empty_generic(size, device_allocator(), kCudaKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  const ScopedBinding binding(context_for_new_tensor(device, pin_memory));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

/// Runs the CPU's resize_ or set_, which grow a storage through its own allocator. They set the
/// sizes first, so running out of memory would otherwise leave a tensor that reaches past its
/// storage.
template <typename Function>
void regrow(const at::Tensor& self, const Context& context, const Function& grow) {
  const ScopedBinding binding(context);
  c10::Storage storage = self.storage();
  const at::DimVector sizes(self.sizes());
  const at::DimVector strides(self.strides());
  const int64_t offset = self.storage_offset();
  try {
    grow();
  } catch (const c10::OutOfMemoryError&) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    throw;
  }
}

/// The CPU's functions would copy the old bytes, of which a dry run has none.
void make_room_if_dry(const c10::Storage& storage, size_t bytes) {
  Context& context = context_of(storage);
  DryRun* dry = context.process().dry_run();
  if (dry == nullptr || bytes <= storage.nbytes()) return;
  storage.set_data_ptr_noswap(dry->allocate(context, bytes));
  storage.set_nbytes(bytes);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  Context& context = context_of(self.storage());
  if (c10::multiply_integers(size) > self.numel()) context.process().order().hold(unwritten(self));
  make_room_if_dry(self.storage(), at::detail::computeStorageNbytesContiguous(
                                       size, self.itemsize(), self.storage_offset()));
  regrow(self, context, [&] { at::native::resize_(self, size, format); });
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage source, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  TORCH_CHECK(self.device() == source.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", source.device(), "\".");
  make_room_if_dry(source,
                   stride.empty()
                       ? at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset)
                       : at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset));
  regrow(self, context_of(source),
         [&] { at::native::set_storage_cpu_(self, std::move(source), offset, size, stride); });
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  const ScopedBinding binding(context_of(self.storage()));
  return set_storage(self, {c10::Storage::use_byte_size_t(), 0, device_allocator(), true}, 0, {0},
                     {});
}

void record(at::Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), stream);
}

}  // namespace

void register_storage_kernels(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("record_stream", TORCH_FN(record));

  // These read and write only metadata, so LibTorch's own work on any device.
  aten.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
}

}  // namespace lockstep::test::gpu_internal
