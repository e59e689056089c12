// Makes a job repeatable.
#pragma once

#include <cstdint>

namespace lockstep {

/// Seeds LibTorch's CPU and GPU generators, and the shuffling of every DataLoader that this process
/// makes afterwards without a seed of its own.
void seed_everything(uint64_t seed);

}  // namespace lockstep
