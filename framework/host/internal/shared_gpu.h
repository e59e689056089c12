// Several ranks on one GPU, to try a job on a machine that has no more. They take turns on it, so
// it is of no use for training, and off unless this variable is set.
#pragma once

#include <optional>
#include <string>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep::internal {

inline constexpr const char* kShareGpu = "LOCKSTEP_SHARE_GPU";

/// How many GPUs the first one stands for, given that variable's value. 0 if it is not shared.
inline int shared_gpu_count(const std::optional<std::string>& value) {
  constexpr int kMost = 64;
  if (!value || trim(*value).empty()) return 0;
  const int count = parse_integer(*value).value_or(-1);
  require(count >= 0 && count <= kMost, kShareGpu, *value,
          fmt::format("the number of GPUs that one is to stand for, from 0 to {}", kMost));
  return count;
}

}  // namespace lockstep::internal
