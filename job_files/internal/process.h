// What follows from a process's description.
#pragma once

#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "lockstep/job_files/launch.h"
#include "lockstep/job_files/visible_devices.h"

namespace lockstep::test::launchers {

inline int visible_gpu_count(const ProcessSpec& process, const Cluster& cluster) {
  std::vector<int> all(cluster.nodes[process.node].gpus);
  std::iota(all.begin(), all.end(), 0);
  std::optional<std::string_view> value;
  if (const auto found = process.env.find("CUDA_VISIBLE_DEVICES"); found != process.env.end()) {
    value = found->second;
  }
  return static_cast<int>(visible_gpus(value, process.accessible_gpus.value_or(all)).size());
}

}  // namespace lockstep::test::launchers
