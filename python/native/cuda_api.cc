// The parts of torch.cuda that a CPU build of PyTorch leaves out, and that Python cannot supply.

#include <cstring>

#include <ATen/Context.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/python/native/c_api.h"

namespace lockstep::python {
namespace {

namespace gpu = test::gpu_internal;

/// DistributedDataParallel's logger needs one for its device. Kernels take no time here.
struct NoGpuTime final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

at::Generator default_generator(int64_t index) {
  return gpu::visible_context(static_cast<c10::DeviceIndex>(index)).default_generator();
}

}  // namespace

/// Before torch._C is imported, which looks at once for what CUDA there is.
LOCKSTEP_C_API void lockstep_register_gpus() {
  gpu::register_virtual_gpus();
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device /*device*/) { return std::make_unique<NoGpuTime>(); });
}

LOCKSTEP_C_API int lockstep_device_count() { return gpu::device_count(); }

/// As CUDA's: the new memory comes from the current stream, where the old values are copied.
LOCKSTEP_C_API const char* lockstep_resize_storage(c10::StorageImpl* given, int64_t bytes) {
  return error_of([&] {
    const c10::Storage storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(given));
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const gpu::ScopedBinding binding(gpu::context_of(storage));
    const c10::Storage fresh(c10::Storage::use_byte_size_t(), bytes, gpu::device_allocator(),
                             /*resizable=*/true);
    if (const auto kept = std::min(bytes, static_cast<int64_t>(storage.nbytes())); kept > 0) {
      gpu::note_access(storage, {.region = gpu::Region(kept), .name = "resize_"});
      gpu::note_access(fresh, {.region = gpu::Region(kept), .writes = true, .name = "resize_"});
      std::memcpy(fresh.mutable_data(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(fresh.mutable_data_ptr()));
    storage.set_nbytes(bytes);
  });
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("default_generator(int index) -> Generator?", default_generator);
}

}  // namespace lockstep::python
