#include "lockstep/mocks/gpu/internal/futures.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

namespace lockstep::test::gpu_internal {
namespace {

using Hold = std::function<void()>;

// A future has events only for a device. PyTorch reserves this type and has no use for it.
constexpr c10::DeviceType kHostEvents = c10::DeviceType::OPENCL;

constinit thread_local const Mark* recorded_mark = nullptr;
constinit thread_local const Hold* recorded_hold = nullptr;

/// A device that has nothing but events, each of which calls a function when it is waited for.
class HostEvents final : public c10::impl::NoOpDeviceGuardImpl<kHostEvents> {
 public:
  // Otherwise none, or autograd would start a thread for it.
  c10::DeviceIndex deviceCount() const noexcept override { return recorded_hold != nullptr; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getStream(device);
  }
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = new Hold(*recorded_hold);
  }
  void block(void* event, const c10::Stream& /*stream*/) const override {
    (*static_cast<Hold*>(event))();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Hold*>(event);
  }
};

/// A future records an event for each device that it is told its values are on.
FuturePtr completed_on(c10::Device device, const std::vector<at::Tensor>& values) {
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
  const c10::Storage token(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device));
  std::vector storages{token.getWeakStorageImpl()};
  for (const at::Tensor& value : values) {
    if (value.device() == device) storages.push_back(value.storage().getWeakStorageImpl());
  }
  future->markCompleted(values, std::move(storages));
  return future;
}

}  // namespace

FuturePtr future_of_stream(const std::vector<at::Tensor>& values, c10::Device device,
                           const Mark& end) {
  recorded_mark = &end;
  const auto reset = c10::make_scope_exit([] { recorded_mark = nullptr; });
  return completed_on(device, values);
}

FuturePtr future_of_host(const std::vector<at::Tensor>& values, const std::function<void()>& hold) {
  static const c10::impl::DeviceGuardImplRegistrar registrar(kHostEvents, new HostEvents);
  recorded_hold = &hold;
  const auto reset = c10::make_scope_exit([] { recorded_hold = nullptr; });
  return completed_on({kHostEvents, 0}, values);
}

const Mark* mark_to_record() { return recorded_mark; }

}  // namespace lockstep::test::gpu_internal
