// How long a kernel or a collective takes on a GPU, in seconds.
#pragma once

#include "lockstep/mocks/internal/dry/tape.h"
#include "lockstep/scenarios/internal/gpu_table.h"

namespace lockstep::test::internal {

double seconds_of(const KernelWork& work, const GpuModel& gpu);

/// From when the last rank has come.
double seconds_of(const TapedCollective& collective, const GpuModel& gpu);

/// The share of a collective's time that it takes from the kernels beside it, whose processors and
/// memory it uses.
inline constexpr double kShareTakenFromKernels = 0.1;

}  // namespace lockstep::test::internal
