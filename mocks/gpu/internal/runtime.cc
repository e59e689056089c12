// What LibTorch asks of the CUDA runtime: devices, streams, events, generators and allocators.

#include <chrono>
#include <memory>
#include <utility>

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/futures.h"
#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/gpu/internal/memory.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace {

c10::DeviceIndex exchange_device(c10::DeviceIndex index) {
  c10::DeviceIndex& current = this_thread().device;
  if (index == current) return current;
  return std::exchange(current, visible_context(index).device().index());
}

c10::Device resolved(c10::Device device) {
  if (!device.has_index()) return {c10::kCUDA, this_thread().device};
  TORCH_CHECK(device.index() < kMaxGpus, "CUDA error: invalid device ordinal ", device);
  return device;
}

void synchronize(c10::DeviceIndex index) {
  Context& context = visible_context(index);
  context.touch();
  Process& process = context.process();
  process.synchronize(process.order().mark_device(context.device().index()));
}

Process& owner_of(const c10::Stream& stream) {
  return visible_context(stream.device_index()).process();
}

Stream& state_of(const c10::Stream& stream) {
  return owner_of(stream).order().stream(stream.device_index(), stream.id());
}

struct Event {
  std::shared_ptr<Process> process;
  Mark mark;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }

  c10::Device getDevice() const override { return {c10::kCUDA, this_thread().device}; }
  void setDevice(c10::Device device) const override { exchange_device(device.index()); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, exchange_device(device.index())};
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) this_thread().device = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    device = resolved(device);
    return c10::Stream(c10::Stream::UNSAFE, device, this_thread().streams[device.index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    constexpr int kPoolSize = 32;
    visible_context(device.index()).process().races().note_all_places();
    uint8_t& id = this_thread().last_pool_stream;
    id = id % kPoolSize + 1;
    return c10::Stream(c10::Stream::UNSAFE, resolved(device), id);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    this_thread().streams[previous.device_index()] = static_cast<uint8_t>(stream.id());
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return owner_of(stream).query(owner_of(stream).order().mark(state_of(stream)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "An event of cuda:", int{index},
                " cannot be recorded on a stream of ", stream.device(), ".");
    Process& process = owner_of(stream);
    const Mark* given = mark_to_record();
    destroyEvent(*event, index);
    *event = new Event{process.shared_from_this(),
                       given != nullptr ? *given : process.order().mark(state_of(stream))};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto& [process, mark, time] = *static_cast<Event*>(event);
    process->order().wait(process->order().stream(stream.device_index(), stream.id()), mark);
  }
  bool queryEvent(void* event) const override {
    const auto& [process, mark, time] = *static_cast<Event*>(event);
    return process->query(mark);
  }
  /// The host runs the kernels, so its clock times them.
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize(index); }
  void synchronizeStream(const c10::Stream& stream) const override {
    visible_context(stream.device_index()).touch();
    owner_of(stream).synchronize(state_of(stream));
  }
  void synchronizeEvent(void* event) const override {
    const auto& [process, mark, time] = *static_cast<Event*>(event);
    process->synchronize(mark);
  }
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return device_count() > 0; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return visible_context(index).touched();
  }

  c10::DeviceIndex getCurrentDevice() const override { return this_thread().device; }
  c10::DeviceIndex current_device() const override { return this_thread().device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchange_device(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return exchange_device(index);
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchange_device(index);
  }
  void deviceSynchronize(c10::DeviceIndex index) const override { synchronize(index); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return visible_context(index).default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return make_generator(visible_context(index).device(), c10::default_rng_seed_val);
  }

  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Device getDeviceFromPtr(void* /*data*/) const override {
    C10_THROW_ERROR(NotImplementedError,
                    "from_blob cannot tell which virtual GPU a pointer belongs to. Name it with "
                    "at::for_blob(...).target_device(device).");
  }
};

}  // namespace

void register_runtime() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  at::CUDAHooksRegistry()->Register("CUDAHooks",
                                    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  c10::SetAllocator(c10::kCUDA, device_allocator());
}

bool register_virtual_gpus() {
  static const bool registered = [] {
    if (at::CUDAHooksRegistry()->Has("CUDAHooks")) return false;
    register_runtime();
    // Never destroyed: operators must keep working while other statics are.
    static auto* const aten = new torch::Library(torch::Library::IMPL, "aten",
                                                 c10::DispatchKey::CUDA, __FILE__, __LINE__);
    register_storage_kernels(*aten);
    register_copy_kernel(*aten);
    register_cuda_only_kernels(*aten);
    register_attention(*aten);
    register_batch_norm_steps(*aten);
    register_cpu_fallback(*aten);
    return true;
  }();
  return registered;
}

}  // namespace lockstep::test::gpu_internal
