// A made-up cluster, and the processes that a launcher starts on it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"
#include "lockstep/framework/host/warning.h"

namespace lockstep::test {

/// The most processes that a fake launcher starts.
inline constexpr int kMaxProcesses = 65536;

/// The most GPUs that a made-up node can have.
inline constexpr int kMaxGpusPerNode = 64;

struct Node {
  std::string name;
  int gpus = 0;
  std::optional<int> cpus;  ///< Unset means as many as any job asks for.
};

/// How a virtual GPU counts the memory of tensors.
struct GpuAllocator {
  /// As PyTorch's caching allocator does, with rounding, reserved segments and cuBLAS's workspaces.
  /// Otherwise each tensor takes exactly its bytes.
  bool caching = false;
  /// For each stream, in the forward and in the backward pass. PyTorch takes 32 MiB on Hopper.
  int64_t workspace_bytes = 8'519'680;
};

struct Cluster {
  std::vector<Node> nodes;
  int64_t gpu_memory_bytes = int64_t{80} << 30;
  Variables env;                  ///< Inherited by every process.
  std::vector<int> ports_in_use;  ///< Held by another job, on every node.
  bool interactive = false;
  GpuAllocator gpu_allocator;
};

struct ProcessSpec {
  int node = 0;   ///< An index into Cluster::nodes.
  Variables env;  ///< The whole environment.
  /// The physical GPUs that a device cgroup leaves to the process, which CUDA numbers from 0.
  /// Unset means all of the node's.
  std::optional<std::vector<int>> accessible_gpus;
};

/// At its end the job gets SIGTERM, and SIGKILL 30 seconds later.
struct TimeLimit {
  std::chrono::seconds length{};
  int warning_signal = 0;               ///< 0 if none reaches the program.
  std::chrono::seconds warning_lead{};  ///< The warning comes at least so long before the end.
  bool warns_children = true;           ///< It also reaches processes that the program starts.
};

struct Launch {
  std::vector<ProcessSpec> processes;
  /// For each node, the physical GPUs that a scheduler reserved. Empty without a scheduler.
  std::vector<std::vector<int>> allocated_gpus;
  /// Files that the launcher writes before it starts anything: path to contents.
  std::map<std::string, std::string> files;
  /// Further names by which a node is reached, such as that of a pod: name to node index.
  std::map<std::string, int> host_aliases;
  std::vector<Warning> warnings;
  std::optional<TimeLimit> time_limit;
};

}  // namespace lockstep::test
