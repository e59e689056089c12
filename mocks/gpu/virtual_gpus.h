// Virtual GPUs: `tensor.to("cuda:3")` on CPU-only LibTorch. Values come from the CPU kernels, while
// devices, memory and errors behave as on hardware. Linking this library registers them.
//
//   auto node = std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 4});
//   auto process = std::make_shared<GpuProcess>(node, GpuProcessOptions{});
//   const ScopedGpuProcess scope(process);
//   torch::ones({2}, "cuda:3");
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "lockstep/job_files/launch.h"

namespace lockstep::test {

class GpuProcess;

namespace gpu_internal {
class Node;
class Process;
class ScopedBinding;
Process& state_of(const GpuProcess& process);
}  // namespace gpu_internal

enum class GpuBacking {
  kVirtual,
  kSharedWithForks,  ///< Virtual, and processes forked later compete for the same memory.
  kHardware,         ///< Tensors are on real GPUs. Only the numbering is kept here.
};

struct GpuNodeOptions {
  std::string host_name = "node0";
  int gpus = 0;                              ///< At most 64.
  int64_t memory_bytes = int64_t{80} << 30;  ///< Of each GPU.
  GpuBacking backing = GpuBacking::kVirtual;
  GpuAllocator allocator;
};

/// The physical GPUs of one machine. Its processes compete for their memory.
class GpuNode {
 public:
  /// Throws MisconfigurationError if a count is out of range.
  explicit GpuNode(GpuNodeOptions options);

 private:
  friend class GpuProcess;

  std::shared_ptr<gpu_internal::Node> node_;
};

struct GpuProcessOptions {
  /// The physical GPUs that a device cgroup leaves to the process. Unset means all.
  std::optional<std::vector<int>> accessible;
  /// Returns CUDA_VISIBLE_DEVICES. As with CUDA, it is read once, when first needed.
  std::function<std::optional<std::string>()> visible_devices;
  /// The first seed of the process's GPU generators.
  uint64_t seed = 0;
  /// Called when the process first touches a physical GPU, that is, would create a context there.
  std::function<void(int physical)> on_first_touch;
};

struct GpuUsage {
  int64_t allocated_bytes = 0;  ///< By this process, now.
  int64_t peak_bytes = 0;
  int64_t free_bytes = 0;  ///< On the GPU, after what all processes hold.
  int64_t total_bytes = 0;
  int64_t reserved_bytes = 0;  ///< What is allocated, and what a caching allocator keeps.
  int64_t peak_reserved_bytes = 0;
};

/// One process's view of its node's GPUs. Any thread may call these, and only `touch` touches a
/// GPU. An `index` that the process cannot see throws c10::Error. Tensors may outlive their
/// process, and hold their memory until they are freed.
class GpuProcess {
 public:
  GpuProcess(std::shared_ptr<GpuNode> node, GpuProcessOptions options);
  GpuProcess(const GpuProcess&) = delete;
  GpuProcess& operator=(const GpuProcess&) = delete;
  ~GpuProcess();

  int device_count() const;
  /// The physical GPU behind `cuda:index`.
  int physical(int index) const;
  /// The physical GPUs that the process has touched, in ascending order.
  std::vector<int> touched() const;
  /// Creates a context on `cuda:index`, as a collective without tensors does.
  void touch(int index);
  GpuUsage usage(int index) const;
  /// The most that the process has held at once on any one GPU.
  int64_t peak_bytes() const;
  /// What the process holds now, on all GPUs.
  int64_t allocated_bytes() const;
  /// How often the host has had to wait for a GPU: `item()`, blocking copies either way, operators
  /// whose result's shape depends on values (`nonzero`, masks), and explicit synchronization.
  int64_t host_synchronizations() const;

 private:
  friend class ScopedGpuProcess;
  friend gpu_internal::Process& gpu_internal::state_of(const GpuProcess& process);

  std::shared_ptr<gpu_internal::Process> process_;
};

/// Makes the calling thread belong to `process` for a scope. Other threads see no GPUs.
///
/// The scope starts on cuda:0 and runs backward passes on this thread. Scopes nest. Completing a
/// c10::ivalue::Future that holds GPU tensors needs a scope of the process that owns them.
class ScopedGpuProcess {
 public:
  explicit ScopedGpuProcess(std::shared_ptr<GpuProcess> process);
  ScopedGpuProcess(const ScopedGpuProcess&) = delete;
  ScopedGpuProcess& operator=(const ScopedGpuProcess&) = delete;
  ~ScopedGpuProcess();

 private:
  std::shared_ptr<GpuProcess> process_;
  std::unique_ptr<gpu_internal::ScopedBinding> binding_;
  bool was_multithreaded_;
};

/// A CPU tensor over the same memory, outside autograd. A CPU tensor is returned detached. Any
/// thread may call this, and it touches no GPU. It waits for a collective that has yet to write the
/// values, and orders nothing. The alias keeps the values alive, but not their charge to the GPU,
/// and it cannot grow.
at::Tensor cpu_alias(const at::Tensor& tensor);

}  // namespace lockstep::test
