// Where a rank's default random generators stand: the CPU's, and those of the GPUs that it uses.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <ATen/core/Generator.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {

class GeneratorStates {
 public:
  explicit GeneratorStates(const GpuProcess& gpus);

  /// A digest that is the same on ranks that have drawn the same numbers since this was made, even
  /// if one drew more of them. 0 if nothing was drawn.
  uint64_t drawn_from() const;

 private:
  std::vector<std::pair<at::Generator, uint64_t>> states_;
};

}  // namespace lockstep::test::internal
