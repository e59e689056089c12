// The books of the virtual GPUs: which ones a process sees, what it holds on each, and which
// process the calling thread belongs to. Any thread may use any of these objects.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include "lockstep/job_files/launch.h"
#include "lockstep/mocks/gpu/internal/block_cache.h"
#include "lockstep/mocks/gpu/internal/dry_run.h"
#include "lockstep/mocks/gpu/internal/host_watch.h"

namespace lockstep::test::gpu_internal {

inline constexpr int kMaxGpus = 64;

/// The physical GPUs of one machine.
class Node {
 public:
  using Counters = std::shared_ptr<std::atomic<int64_t>[]>;  ///< One for each GPU.

  Node(std::string host_name, int gpus, int64_t memory_bytes, bool shared_with_forks,
       GpuAllocator allocator);

  /// For a process that shares the node with other programs. All of them count in `used`, and this
  /// one also in `own`, so that its part can be taken off when it dies.
  void count_in(Counters used, Counters own);

  const std::string& host_name() const { return host_name_; }
  int gpus() const { return gpus_; }
  int64_t memory_bytes() const { return memory_bytes_; }
  const GpuAllocator& allocator() const { return allocator_; }
  int64_t used_bytes(int physical) const { return used_bytes_[physical]; }

  /// Takes nothing and returns false if `bytes` do not fit.
  bool try_take(int physical, int64_t bytes);
  void give_back(int physical, int64_t bytes);

 private:
  std::string host_name_;
  int64_t memory_bytes_;
  int gpus_;
  GpuAllocator allocator_;
  Counters used_bytes_;
  Counters own_bytes_;
};

class Process;

/// What one process has on one GPU.
class Context {
 public:
  Context(Process& process, c10::DeviceIndex index, int physical);

  Process& process() const { return process_; }
  c10::Device device() const { return {c10::kCUDA, index_}; }
  int physical() const { return physical_; }
  /// As in "cuda:1 (GPU 3 of node0)".
  std::string describe() const;

  void touch();
  bool touched() const { return touched_; }

  /// Throws c10::OutOfMemoryError, and charges nothing, if `bytes` do not fit. A dry run goes on.
  Charge charge(int64_t bytes, const Stream& stream);
  /// The same for a tensor that is to have more `bytes` than it has been charged.
  void grow(Charge& held, int64_t bytes, const Stream& stream);
  void refund(const Charge& held);
  /// After a product of matrices: the caching allocator gives cuBLAS its workspace.
  void use_blas();
  void empty_cache();
  /// For a dry run: what no allocator counts, such as the context and NCCL's buffers.
  void take_outside(int64_t bytes);
  /// For a dry run: the most that it has needed of the GPU, which may be more than there is.
  int64_t peak_taken_bytes() const { return peak_taken_bytes_; }
  /// The share of the GPU that the process allows itself.
  std::atomic<double>& memory_fraction() { return memory_fraction_; }
  int64_t allocated_bytes() const { return allocated_bytes_; }
  int64_t reserved_bytes() const { return reserved_bytes_; }
  int64_t peak_reserved_bytes() const { return peak_reserved_bytes_; }
  int64_t free_bytes() const;
  int64_t peak_bytes() const { return peak_bytes_; }
  /// A second peak, which the program can reset through LibTorch without hiding the first.
  int64_t recent_peak_bytes() const { return recent_peak_bytes_; }
  void reset_recent_peak() { recent_peak_bytes_ = allocated_bytes_.load(); }

  const at::Generator& default_generator();

  /// Where the calling thread's kernels go on this GPU.
  Stream& current_stream() const;

 private:
  bool has_room_for(int64_t bytes) const;
  void reserve(int64_t bytes, int64_t asked_for);
  void unreserve(int64_t bytes);
  Charge take_block(int64_t bytes, const Stream& stream);

  Process& process_;
  c10::DeviceIndex index_;
  int physical_;
  Stream& default_stream_;
  std::atomic<bool> touched_ = false;
  std::atomic<int64_t> allocated_bytes_ = 0;
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<int64_t> recent_peak_bytes_ = 0;
  std::atomic<int64_t> reserved_bytes_ = 0;
  std::atomic<int64_t> peak_reserved_bytes_ = 0;
  std::atomic<double> memory_fraction_ = 1;
  int64_t outside_bytes_ = 0;
  std::atomic<int64_t> peak_taken_bytes_ = 0;
  std::recursive_mutex cache_mutex_;  ///< Guards the next two.
  BlockCache cache_;
  std::set<std::pair<const Stream*, bool>> workspaces_;  ///< And whether for backward passes.
  std::once_flag generator_created_;
  at::Generator generator_;
};

/// Shared by a GpuProcess and by every allocation that it made.
class Process : public std::enable_shared_from_this<Process> {
 public:
  struct Callbacks {
    std::function<std::optional<std::string>()> visible_devices;
    std::function<void(int physical)> on_first_touch;
  };

  Process(std::shared_ptr<Node> node, std::vector<int> accessible, uint64_t seed,
          Callbacks callbacks);

  Node& node() const { return *node_; }
  int device_count();
  /// Throws CUDA's "invalid device ordinal" unless the process sees `cuda:index`.
  Context& context(int index);
  /// Empty until CUDA_VISIBLE_DEVICES has been read, which this does not cause.
  std::span<const std::unique_ptr<Context>> known_contexts() const;

  Order& order() { return order_; }
  Races& races() { return races_; }
  HostWatch& host_watch() { return host_watch_; }

  /// Null in a process whose tensors have values.
  DryRun* dry_run() const { return dry_run_; }
  void set_dry_run(DryRun* run) {
    dry_run_ = run;
    order_.watch_with(run);
  }

  /// The host waits for a GPU to reach `mark`.
  void synchronize(const Mark& mark);
  void synchronize(Stream& stream) { synchronize(order_.mark(stream)); }
  /// Whether the GPU has reached `mark`.
  bool query(const Mark& mark);
  int64_t host_synchronizations() const { return host_synchronizations_; }

  /// Lets go of what the callbacks captured, which a surviving tensor must not keep alive.
  void drop_callbacks() { callbacks_ = {}; }

 private:
  friend class Context;

  void enumerate_gpus();

  std::shared_ptr<Node> node_;
  std::vector<int> accessible_;
  uint64_t seed_;
  Callbacks callbacks_;
  std::atomic<int64_t> host_synchronizations_ = 0;
  DryRun* dry_run_ = nullptr;
  Order order_;
  Races races_{order_};
  HostWatch host_watch_{races_};

  std::mutex enumeration_mutex_;
  std::atomic<bool> enumerated_ = false;  ///< Once set, the two below no longer change.
  std::optional<std::string> visible_devices_;
  std::vector<std::unique_ptr<Context>> contexts_;
};

/// What CUDA keeps per thread.
struct Binding {
  Process* process = nullptr;
  c10::DeviceIndex device = 0;
  std::array<uint8_t, kMaxGpus> streams = {};  ///< The current one of each device.
  uint8_t last_pool_stream = 0;
};

Binding& this_thread();

/// For a real process that is one simulated process as a whole.
struct WholeProcess {
  /// Makes it, at the first use of a GPU.
  Process& (*get)();
  /// Null until then.
  Process* (*get_if_made)();
  /// How many GPUs it would see if it were made now.
  int (*count_gpus)();
};
/// From now on, that is the process of each thread that has no other.
void bind_all_threads(const WholeProcess& whole);
/// The calling thread's, or null. It makes none.
Process* current_process();

/// That of the calling thread's process, or null.
DryRun* current_dry_run();

/// How many GPUs the calling thread sees.
c10::DeviceIndex device_count();

/// The calling thread's `cuda:index`, or its current device for -1. Throws if it sees no such GPU.
Context& visible_context(c10::DeviceIndex index = -1);

/// Gives the calling thread a fresh binding for a scope.
class ScopedBinding {
 public:
  explicit ScopedBinding(Process& process);
  /// Makes that GPU current. A thread of the same process keeps its streams.
  explicit ScopedBinding(const Context& context);
  ScopedBinding(const ScopedBinding&) = delete;
  ScopedBinding& operator=(const ScopedBinding&) = delete;
  ~ScopedBinding();

 private:
  Binding previous_;
};

}  // namespace lockstep::test::gpu_internal
