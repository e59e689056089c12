#include "lockstep/mocks/internal/checks/generator_states.h"

#include <ATen/Context.h>

#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/internal/checks/tensor_digest.h"

namespace lockstep::test::internal {

using gpu_internal::digest_of_state;

GeneratorStates::GeneratorStates(const GpuProcess& gpus) {
  const auto add = [this](at::Device device) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    states_.emplace_back(generator, digest_of_state(generator));
  };
  add(at::kCPU);
  // Counting GPUs would fix CUDA_VISIBLE_DEVICES, which the program may yet set.
  if (gpus.allocated_bytes() == 0) return;
  for (int index = 0; index < gpus.device_count(); ++index) {
    if (gpus.usage(index).allocated_bytes > 0)
      add({at::kCUDA, static_cast<c10::DeviceIndex>(index)});
  }
}

uint64_t GeneratorStates::drawn_from() const {
  uint64_t digest = 0;
  for (const auto& [generator, state] : states_) {
    // The seed tells apart ranks that began alike, and were then given seeds of their own.
    if (digest_of_state(generator) != state)
      digest = mix(mix(digest, state), generator.current_seed());
  }
  return digest;
}

}  // namespace lockstep::test::internal
