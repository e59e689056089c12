// The parts of torch.cuda that a CPU build of PyTorch leaves out, and that Python cannot supply.

#include <cstring>

#include <ATen/Context.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/csrc/profiler/stubs/base.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/registration.h"
#include "lockstep/mocks/gpu/visible_devices.h"
#include "lockstep/python/native/c_api.h"

namespace lockstep::python {
namespace {

namespace gpu = test::gpu_internal;

/// DistributedDataParallel's logger needs one for its device.
struct NoGpuTime final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

/// The profiler's clock for kernels, which is the host's, since the host runs them. Nothing listens
/// to NVTX.
struct KernelClock final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  bool enabled() const override { return true; }
  void record(c10::DeviceIndex* device, Event* event, int64_t* host_ns) const override {
    const int64_t now = c10::getTime();
    *event = std::make_shared<int64_t>(now);
    if (device != nullptr) *device = gpu::this_thread().device;
    if (host_ns != nullptr) *host_ns = now;
  }
  /// In microseconds.
  float elapsed(const Event* start, const Event* end) const override {
    const auto time = [](const Event* event) { return *static_cast<int64_t*>(event->get()); };
    return static_cast<float>(time(end) - time(start)) / 1000;
  }
  void onEachDevice(std::function<void(int)> action) const override {
    for (int index = 0; index < gpu::device_count(); ++index) action(index);
  }
  void synchronize() const override {}
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

at::Generator default_generator(int64_t index) {
  return gpu::visible_context(static_cast<c10::DeviceIndex>(index)).default_generator();
}

c10::Storage storage_of(c10::StorageImpl* borrowed) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(borrowed);
}

}  // namespace

/// Before torch._C is imported, which looks at once for what CUDA there is.
LOCKSTEP_C_API void lockstep_register_gpus() {
  gpu::register_virtual_gpus();
  static KernelClock clock;
  torch::profiler::impl::registerCUDAMethods(&clock);
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device /*device*/) { return std::make_unique<NoGpuTime>(); });
}

LOCKSTEP_C_API int lockstep_device_count() { return gpu::device_count(); }

/// As CUDA's: the new memory comes from the current stream, where the old values are copied.
LOCKSTEP_C_API const char* lockstep_resize_storage(c10::StorageImpl* given, int64_t bytes) {
  return error_of([&] {
    const c10::Storage storage = storage_of(given);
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

/// Keeps a GPU storage's bytes in `host`, which other processes can map.
LOCKSTEP_C_API const char* lockstep_move_storage(c10::StorageImpl* given, c10::StorageImpl* host) {
  return error_of([&] {
    TORCH_CHECK(gpu::move_to_host_storage(storage_of(given), storage_of(host)),
                "Attempted to send CUDA tensor received from another process; this is not "
                "currently supported. Consider cloning before sending.");
  });
}

/// Reads the fraction of a GPU that the process may fill, or first sets it if it is not negative.
LOCKSTEP_C_API const char* lockstep_memory_fraction(int index, double* fraction) {
  return error_of([&] {
    auto& own = gpu::visible_context(static_cast<c10::DeviceIndex>(index)).memory_fraction();
    if (*fraction >= 0) own = *fraction;
    *fraction = own;
  });
}

LOCKSTEP_C_API const char* lockstep_is_touched(int index, bool* touched) {
  return error_of(
      [&] { *touched = gpu::visible_context(static_cast<c10::DeviceIndex>(index)).touched(); });
}

/// The text is valid until this thread's next call.
LOCKSTEP_C_API const char* lockstep_gpu_uuid(int index, const char** text) {
  return error_of([&] {
    thread_local std::string uuid;
    uuid = test::gpu_uuid(gpu::visible_context(static_cast<c10::DeviceIndex>(index)).physical());
    *text = uuid.c_str();
  });
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("default_generator(int index) -> Generator?", default_generator);
}

}  // namespace lockstep::python
