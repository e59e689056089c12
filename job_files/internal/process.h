// What follows from a process's description.
#pragma once

#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "lockstep/job_files/launch.h"
#include "lockstep/job_files/visible_devices.h"

namespace lockstep::test::launchers {

/// The physical GPUs behind cuda:0, cuda:1 and so on.
inline std::vector<int> visible_gpus_of(const ProcessSpec& process, const Cluster& cluster) {
  std::vector<int> all(cluster.nodes[process.node].gpus);
  std::iota(all.begin(), all.end(), 0);
  std::optional<std::string_view> value;
  if (const auto found = process.env.find("CUDA_VISIBLE_DEVICES"); found != process.env.end()) {
    value = found->second;
  }
  return visible_gpus(value, process.accessible_gpus.value_or(all));
}

inline int visible_gpu_count(const ProcessSpec& process, const Cluster& cluster) {
  return static_cast<int>(visible_gpus_of(process, cluster).size());
}

}  // namespace lockstep::test::launchers
