#include "lockstep/mocks/gpu/internal/generator.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/TensorImpl.h>

#include "lockstep/framework/internal/digest.h"

namespace lockstep::test::gpu_internal {
namespace {

/// CUDA's state.
struct Position {
  uint64_t seed = 0;
  uint64_t offset = 0;
};

constexpr uint64_t kOffsetStep = 4;  // Philox makes four numbers at a time.

uint64_t next_number(const at::Generator& engine) {
  return engine.clone().get<at::CPUGeneratorImpl>()->random64();
}

uint64_t digest_of(const Position& position) {
  return lockstep::internal::Digest().add(position.seed).add(position.offset).value();
}

/// An engine makes its numbers in blocks. Two words tell which block it is in.
uint64_t digest_of_engine(const at::Generator& engine) {
  at::CPUGeneratorImpl& cpu = *engine.get<at::CPUGeneratorImpl>();
  const at::mt19937_data_pod state = cpu.engine().data();
  if (state.next_ == 0) return digest_of({state.seed_, 0});
  return lockstep::internal::Digest()
      .add(uint64_t{state.state_[1]} << 32U | state.state_[2])
      .add(state.next_)
      .add(cpu.next_float_normal_sample().has_value() ? 1 : 0)
      .add(cpu.next_double_normal_sample().has_value() ? 1 : 0)
      .value();
}

/// A state that is CUDA's, or CUDA's with zeros up to the size of the CPU's.
std::optional<Position> position_in(const c10::TensorImpl& state) {
  at::detail::check_rng_state(state);
  const std::span bytes(static_cast<const char*>(state.data()), static_cast<size_t>(state.numel()));
  if (bytes.size() < sizeof(Position) ||
      !std::ranges::all_of(bytes.subspan(sizeof(Position)), std::logical_not())) {
    return std::nullopt;
  }
  Position position;
  std::memcpy(&position, bytes.data(), sizeof position);
  return position;
}

/// Once seeded, it is one CPU engine. That cannot jump, so from the first use of an offset each
/// kernel has an engine of its own, which depends only on the seed and the offset.
///
/// It keeps only its seed until the first draw. An engine takes 5 kB, and torch::manual_seed seeds
/// every GPU of every rank.
class VirtualGenerator final : public c10::GeneratorImpl {
 public:
  VirtualGenerator(c10::Device device, uint64_t seed)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), seed_(seed) {}

  static c10::DeviceType device_type() { return c10::kCUDA; }

  at::Generator engine_for_kernel() {
    const std::scoped_lock lock(engine_mutex_);
    if (!offset_) return only_engine();
    const uint64_t offset = std::exchange(*offset_, *offset_ + kOffsetStep);
    return at::detail::createCPUGenerator(offset == 0 ? seed_ : at::Philox4_32(seed_, 0, offset)());
  }

  void set_current_seed(uint64_t seed) override { become(seed, {}, std::nullopt); }

  uint64_t current_seed() const override {
    const std::scoped_lock lock(engine_mutex_);
    return seed_;
  }

  uint64_t seed() override {
    const uint64_t seed = c10::detail::getNonDeterministicRandom();
    set_current_seed(seed);
    return seed;
  }

  /// Always of the CPU's size, so that one state can be loaded in place of another.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const std::scoped_lock lock(engine_mutex_);
    at::Generator engine = only_engine();
    const std::scoped_lock engine_lock(engine.mutex());
    auto state = engine.unsafeGetGeneratorImpl()->get_state();
    if (offset_) {
      const Position position{seed_, *offset_};
      std::memset(state->mutable_data(), 0, state->numel());
      std::memcpy(state->mutable_data(), &position, sizeof position);
    }
    return state;
  }

  void set_state(const c10::TensorImpl& state) override {
    if (const auto position = position_in(state))
      return become(position->seed, {}, position->offset);
    const at::Generator restored = at::detail::createCPUGenerator();
    restored.unsafeGetGeneratorImpl()->set_state(state);
    become(restored.current_seed(), restored, std::nullopt);
  }

  void set_offset(uint64_t offset) override { become(current_seed(), {}, offset); }

  /// An engine does not count its draws. It gives 0 before the first, and then a number that
  /// stands for where it is.
  uint64_t get_offset() const override {
    const std::scoped_lock lock(engine_mutex_);
    if (!offset_) {
      const auto distance = static_cast<uint32_t>(
          next_number(only_engine()) - next_number(at::detail::createCPUGenerator(seed_)));
      offset_ = distance * kOffsetStep;
    }
    return *offset_;
  }

  uint64_t digest() const {
    const std::scoped_lock lock(engine_mutex_);
    return offset_ || !engine_.defined() ? digest_of({seed_, offset_.value_or(0)})
                                         : digest_of_engine(engine_);
  }

 private:
  const at::Generator& only_engine() const {
    if (!engine_.defined()) engine_ = at::detail::createCPUGenerator(seed_);
    return engine_;
  }

  void become(uint64_t seed, at::Generator engine, std::optional<uint64_t> offset) {
    TORCH_CHECK(offset.value_or(0) % kOffsetStep == 0, "offset must be a multiple of 4");
    const std::scoped_lock lock(engine_mutex_);
    seed_ = seed;
    engine_ = std::move(engine);
    offset_ = offset;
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
  mutable std::optional<uint64_t> offset_;
};

}  // namespace

at::Generator make_generator(c10::Device device, uint64_t seed) {
  return at::make_generator<VirtualGenerator>(device, seed);
}

at::Generator cpu_engine(const at::Generator& generator) {
  return at::check_generator<VirtualGenerator>(generator)->engine_for_kernel();
}

uint64_t digest_of_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  if (generator.device().is_cpu()) return digest_of_engine(generator);
  const auto* made_up = dynamic_cast<const VirtualGenerator*>(generator.unsafeGetGeneratorImpl());
  return made_up != nullptr ? made_up->digest()
                            : digest_of({generator.current_seed(), generator.get_offset()});
}

}  // namespace lockstep::test::gpu_internal
