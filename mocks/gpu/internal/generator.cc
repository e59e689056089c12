#include "lockstep/mocks/gpu/internal/generator.h"

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/TensorImpl.h>

namespace lockstep::test::gpu_internal {
namespace {

/// Keeps only its seed until the first draw. An engine takes 5 kB, and torch::manual_seed seeds
/// every GPU of every rank.
class VirtualGenerator final : public c10::GeneratorImpl {
 public:
  VirtualGenerator(c10::Device device, uint64_t seed)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), seed_(seed) {}

  static c10::DeviceType device_type() { return c10::kCUDA; }

  at::Generator engine() const {
    const std::scoped_lock lock(engine_mutex_);
    if (!engine_.defined()) engine_ = at::detail::createCPUGenerator(seed_);
    return engine_;
  }

  void set_current_seed(uint64_t seed) override {
    const std::scoped_lock lock(engine_mutex_);
    seed_ = seed;
    engine_ = {};
  }

  uint64_t current_seed() const override {
    const std::scoped_lock lock(engine_mutex_);
    return seed_;
  }

  uint64_t seed() override {
    const uint64_t seed = c10::detail::getNonDeterministicRandom();
    set_current_seed(seed);
    return seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Generator current = engine();
    const std::scoped_lock lock(current.mutex());
    return current.unsafeGetGeneratorImpl()->get_state();
  }

  void set_state(const c10::TensorImpl& state) override {
    const at::Generator restored = at::detail::createCPUGenerator();
    restored.unsafeGetGeneratorImpl()->set_state(state);
    const std::scoped_lock lock(engine_mutex_);
    seed_ = restored.current_seed();
    engine_ = restored;
  }

  void set_offset(uint64_t /*offset*/) override { refuse_offsets(); }
  uint64_t get_offset() const override { refuse_offsets(); }

 private:
  [[noreturn]] static void refuse_offsets() {
    C10_THROW_ERROR(NotImplementedError,
                    "The generator of a virtual GPU has no Philox offset. Use get_state and "
                    "set_state instead.");
  }

  VirtualGenerator* clone_impl() const override {
    const auto state = get_state();
    auto* copy = new VirtualGenerator(device(), current_seed());
    copy->set_state(*state);
    return copy;
  }

  mutable std::mutex engine_mutex_;
  uint64_t seed_;
  mutable at::Generator engine_;
};

}  // namespace

at::Generator make_generator(c10::Device device, uint64_t seed) {
  return at::make_generator<VirtualGenerator>(device, seed);
}

at::Generator cpu_engine(const at::Generator& generator) {
  return at::check_generator<VirtualGenerator>(generator)->engine();
}

}  // namespace lockstep::test::gpu_internal
