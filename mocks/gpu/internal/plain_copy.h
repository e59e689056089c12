// Most copies of a small step move a few adjacent bytes, which takes far less than setting up
// LibTorch's kernel does.
#pragma once

#include <cstring>

#include <torch/version.h>

#include "lockstep/mocks/gpu/internal/memory.h"

namespace lockstep::test::gpu_internal {

/// Whether its elements are adjacent bytes of its storage that mean what they say.
inline bool is_plain(const at::Tensor& tensor) {
#if TORCH_VERSION_MINOR < 13  // Which dropped named tensors.
  if (tensor.has_names()) return false;
#endif
  return tensor.has_storage() && tensor.is_contiguous() &&
         !tensor.key_set().has_any(kLazyValueKeys) && !tensor.is_meta() && !tensor.is_quantized() &&
         tensor.numel() > 0 &&
         (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <=
             tensor.storage().nbytes();
}

/// Copies in the order of the elements, whatever the shapes, or does nothing and returns false.
inline bool try_plain_copy(const at::Tensor& to, const at::Tensor& from) {
  if (to.dtype() != from.dtype() || to.numel() != from.numel() || !is_plain(to) ||
      !is_plain(from) || to.is_alias_of(from))
    return false;
  std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
  return true;
}

}  // namespace lockstep::test::gpu_internal
