// Random generators of virtual GPUs. Each draws what a CPU generator with its seed would draw,
// until its Philox offset is read or set.
#pragma once

#include <cstdint>

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

namespace lockstep::test::gpu_internal {

at::Generator make_generator(c10::Device device, uint64_t seed);

/// The generator to hand to one CPU kernel, whose draws advance `generator`. Throws as CUDA does if
/// `generator` is not a GPU's.
at::Generator cpu_engine(const at::Generator& generator);

/// Where a generator of any device stands. It changes with each draw, and copies no state.
uint64_t digest_of_state(at::Generator generator);

}  // namespace lockstep::test::gpu_internal
