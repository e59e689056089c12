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

}  // namespace lockstep::test::gpu_internal
