#include "lockstep/framework/checkpoint/internal/generators.h"

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "lockstep/framework/internal/digest.h"

namespace lockstep::internal {
namespace {

at::Device gpu(int index) { return {at::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

template <typename Action>
auto with_generator(at::Device device, const Action& action) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return action(generator);
}

at::Tensor state_of(at::Device device) {
  return with_generator(device, [](at::Generator& generator) { return generator.get_state(); });
}

uint64_t seed_from(const at::Tensor& state, uint64_t index) {
  const std::string_view bytes(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  return Digest().add(bytes).add(index).value();
}

}  // namespace

State save_generators(const std::vector<int>& gpus) {
  std::vector<at::Tensor> gpu_states;
  gpu_states.reserve(gpus.size());
  for (const int index : gpus) gpu_states.push_back(state_of(gpu(index)));
  State state;
  state.set("cpu", state_of(at::kCPU));
  state.set("gpus", gpu_states);
  return state;
}

void load_generators(const State& state, const std::vector<int>& gpus) {
  const auto cpu = state.get<at::Tensor>("cpu");
  with_generator(at::kCPU, [&](at::Generator& generator) { generator.set_state(cpu); });
  const std::vector<at::Tensor> gpu_states = state.get_list<at::Tensor>("gpus");
  for (size_t i = 0; i < gpus.size(); ++i) {
    with_generator(gpu(gpus[i]), [&](at::Generator& generator) {
      // A job that ran on the CPU, or on GPUs of another kind, has no state that fits.
      if (i < gpu_states.size() && gpu_states[i].numel() == generator.get_state().numel()) {
        generator.set_state(gpu_states[i]);
      } else {
        generator.set_current_seed(seed_from(cpu, i));
      }
    });
  }
}

State derive_generators(const State& state, int rank) {
  const uint64_t seed = seed_from(state.get<at::Tensor>("cpu"), rank);
  State derived;
  derived.set("cpu", at::detail::createCPUGenerator(seed).get_state());
  derived.set("gpus", std::vector<at::Tensor>());
  return derived;
}

void fork_generators(int rank, const std::vector<int>& gpus) {
  load_generators(derive_generators(save_generators({}), rank), gpus);
}

}  // namespace lockstep::internal
