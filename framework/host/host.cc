// The real host, and each thread's current one.
#include "lockstep/framework/host/host.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/cuda.h>

#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/framework/host/internal/copies.h"
#include "lockstep/framework/host/internal/host_plugin.h"
#include "lockstep/framework/host/internal/network.h"
#include "lockstep/framework/host/internal/spawned_calls.h"
#include "lockstep/framework/version.h"

namespace lockstep {
namespace {

std::atomic<int> caught_signal = 0;

class RealHost final : public Host, private Observer {
 public:
  RealHost() { internal::end_with_parent(); }

  std::optional<std::string> env(const std::string& name) const override {
    return internal::current_variable(name);
  }
  void set_env(const std::string& name, const std::string& value) override {
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
  std::string host_name() const override {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    return name.data();
  }
  bool interactive() const override {
    // What a notebook starts inherits JPY_PARENT_PID, but only the kernel gets a connection file.
    const std::string program = std::filesystem::read_symlink("/proc/self/exe").filename();
    return program == "cling" || program == "clang-repl" ||
           (env("JPY_PARENT_PID") &&
            read_file("/proc/self/cmdline").find("/kernel-") != std::string::npos);
  }
  int free_port() const override { return internal::free_port(); }

  std::chrono::nanoseconds now() const override {
    return std::chrono::steady_clock::now().time_since_epoch();
  }
  void sleep_for(std::chrono::nanoseconds duration) override {
    std::this_thread::sleep_for(duration);
  }

  int gpu_count() const override { return static_cast<int>(torch::cuda::device_count()); }
  GpuMemory gpu_memory(int index) const override {
    const auto device = static_cast<c10::DeviceIndex>(index);
    if (!at::getDeviceAllocator(at::kCUDA)->initialized()) return {};
    const auto tensors = at::accelerator::getDeviceStats(device).allocated_bytes.front();
    // Asking for the capacity would create a context where there is none.
    const bool used = tensors.peak > 0;
    return {.allocated_bytes = tensors.current,
            .peak_bytes = tensors.peak,
            .total_bytes =
                used ? static_cast<int64_t>(at::accelerator::getMemoryInfo(device).second) : 0};
  }

  void relaunch(const std::vector<Child>& children) override {
    if (const auto threads = share_of_cores(children.size() + 1)) {
      set_env("OMP_NUM_THREADS", std::to_string(*threads));
      at::set_num_threads(*threads);
    }
    for (const Child& child : children) internal::start_copy(child.rank, child.variables);
  }
  std::string spawn(const Spawn& spawn) override {
    const auto work = [&](const std::string& input) {
      if (const auto threads = share_of_cores(spawn.workers.size())) at::set_num_threads(*threads);
      // A worker exits without running destructors.
      const auto close =
          c10::make_scope_exit([&] { network_.close(/*failed=*/std::uncaught_exceptions() > 0); });
      return spawn.work(input);
    };
    return spawned_calls_.spawn({spawn.workers, spawn.input, work}, /*fork=*/interactive(), *this);
  }
  bool replaying() const override { return spawned_calls_.replaying(); }
  int run_command(const std::vector<std::string>& arguments) override {
    return internal::ChildProcess(internal::Command{arguments}).wait().shell_status();
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    return network_.connect(options, spawned_calls_.calls_made(), *this);
  }
  ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                            const SubgroupOptions& options) override {
    return network_.subgroup(parent, options, *this);
  }

  void catch_signal(int signal, bool caught) override {
    if (caught && !previous_handlers_.contains(signal)) {
      struct sigaction action{};
      action.sa_handler = [](int number) { caught_signal = number; };
      action.sa_flags = SA_RESTART;
      ::sigaction(signal, &action, &previous_handlers_[signal]);
    } else if (!caught) {
      if (auto previous = previous_handlers_.extract(signal)) {
        ::sigaction(signal, &previous.mapped(), nullptr);
      }
    }
  }
  int take_signal() override { return caught_signal.exchange(0); }

  FileSystem& files() const override { return files_; }
  void print(std::string_view text) override { std::cout << text << std::flush; }
  bool prints_to_terminal() const override { return ::isatty(STDOUT_FILENO) == 1; }
  void warn(const Warning& warning) override {
    std::cerr << fmt::format("lockstep: warning: {}\n", warning.message);
  }
  Observer& observer() override { return *this; }

 private:
  // Ranks that each took every core would spend their time waiting for one another's threads.
  std::optional<int> share_of_cores(size_t processes) const {
    if (env("OMP_NUM_THREADS")) return std::nullopt;
    return std::max(at::get_num_threads() / static_cast<int>(processes), 1);
  }

  void on_job_start(const JobFacts& facts) override { job_ = facts; }
  void on_global_step(int64_t step) override { network_.note_step(step); }

  // Said before the connections close, so that the cause comes ahead of its effects on other ranks.
  void on_failure(const std::exception& error) override {
    if (job_.world_size == 1) return;
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    std::cerr << fmt::format(
        "lockstep: rank {} failed: {}\n", job_.rank,
        torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
    network_.note_failure();
  }

  mutable DiskFileSystem files_;
  internal::SpawnedCalls spawned_calls_;
  internal::Network network_;
  std::map<int, struct sigaction> previous_handlers_;
  JobFacts job_;
};

}  // namespace

std::function<void()> Host::start_background(std::function<void()> work) {
  return [thread = std::make_shared<std::thread>(std::move(work))] { thread->join(); };
}

Host& current_host() {
  if (Host* scoped = internal::Inherited<Host>::current()) return *scoped;
  // Never destroyed: its store must serve the children until they have ended, after main returns.
  static Host* const host = [] {
    Host* real = new RealHost;
    auto* const plugin =
        reinterpret_cast<internal::HostPlugin*>(::dlsym(RTLD_DEFAULT, internal::kHostPluginName));
    return plugin != nullptr ? plugin({kVersion, real, current_label}) : real;
  }();
  return *host;
}

}  // namespace lockstep
