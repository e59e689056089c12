// The one seam between the framework and the outside. Each thread has a current host: the real one,
// unless a simulation or a test has put another in its place.
//
//   class NoGpus : public ForwardingHost { int gpu_count() const override { return 0; } };
//   NoGpus host;
//   const ScopedHost scope(host);
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/host/machine.h"
#include "lockstep/framework/host/observer.h"
#include "lockstep/framework/host/spawn.h"
#include "lockstep/framework/host/variables.h"
#include "lockstep/framework/host/warning.h"
#include "lockstep/framework/internal/inherited.h"

namespace lockstep {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

struct ProcessGroupOptions {
  std::string backend = "gloo";  ///< Or "nccl".
  int rank = 0;
  int world_size = 1;
  std::string main_address = "127.0.0.1";  ///< Where rank 0 listens.
  int main_port = 29500;
  /// For meeting, and for each collective. By default 10 minutes for NCCL and 30 for Gloo.
  std::optional<std::chrono::milliseconds> timeout;
};

struct SubgroupOptions {
  std::vector<int> ranks;  ///< Of the parent, in the subgroup's order. Empty means all.
  std::string backend;     ///< Empty means the parent's.
};

struct GpuMemory {
  int64_t allocated_bytes = 0;  ///< In this process's tensors.
  int64_t peak_bytes = 0;
  int64_t total_bytes = 0;
};

/// Later releases may add methods, so derive your own host from ForwardingHost. A host belongs to
/// one process, and is not thread-safe.
class Host : public Machine {
 public:
  std::string read_file(const std::filesystem::path& path) const final {
    return files().read(path);
  }

  virtual void set_env(const std::string& name, const std::string& value) = 0;

  /// A monotonic clock.
  virtual std::chrono::nanoseconds now() const = 0;
  /// For stamping logs.
  virtual std::chrono::system_clock::time_point time_of_day() const {
    return std::chrono::system_clock::now();
  }
  virtual void sleep_for(std::chrono::nanoseconds duration) = 0;

  /// Creates no context on the GPU.
  virtual GpuMemory gpu_memory(int index) const = 0;

  /// Starts the children and returns. This process waits for them as it exits, and if any of them
  /// or this process dies, all end.
  virtual void relaunch(const std::vector<Child>& children) = 0;
  /// Waits for the workers, and returns the first one's result. If any fails, it ends the others
  /// and throws that failure, with its rank. In a worker it does not return.
  virtual std::string spawn(const Spawn& spawn) = 0;
  /// Whether this is a worker on its way to its call. What it would write has been written.
  virtual bool replaying() const = 0;
  /// Starts `work` on another thread, and returns a function that waits for its end, and that must
  /// be called. Of the host, `work` may use only files(). It must let no std::exception escape.
  virtual std::function<void()> start_background(std::function<void()> work);
  /// Runs a program from PATH, without a shell, and returns its exit status.
  virtual int run_command(const std::vector<std::string>& arguments) = 0;

  /// Blocks until every rank has called it. May be called again for a further group.
  virtual ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) = 0;
  /// Every member must call it, in the same order among their subgroups. Others get null.
  virtual ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                                    const SubgroupOptions& options) = 0;

  /// Returns what `make` would. Every rank gets the same for one `key`, and none changes it, so a
  /// host of several ranks may make it once for all.
  virtual at::Tensor same_on_every_rank(const std::string& /*key*/,
                                        const std::function<at::Tensor()>& make) {
    return make();
  }

  /// While `caught`, the signal does nothing but wait for take_signal().
  virtual void catch_signal(int signal, bool caught) = 0;
  /// The signal caught since the last call, or 0.
  virtual int take_signal() = 0;

  virtual FileSystem& files() const = 0;
  /// Writes to standard output.
  virtual void print(std::string_view text) = 0;
  virtual bool prints_to_terminal() const = 0;
  virtual void warn(const Warning& warning) = 0;
  virtual Observer& observer() = 0;
};

Host& current_host();

/// Makes `host` the calling thread's for a scope, and that of the backward passes that it starts.
class ScopedHost {
 public:
  explicit ScopedHost(Host& host) : scope_(host) {}
  ScopedHost(const ScopedHost&) = delete;
  ScopedHost& operator=(const ScopedHost&) = delete;

 private:
  internal::Inherited<Host> scope_;
};

}  // namespace lockstep
