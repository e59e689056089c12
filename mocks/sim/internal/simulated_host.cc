#include "lockstep/mocks/sim/internal/simulated_host.h"

#include <cstdlib>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/group_options.h"
#include "lockstep/framework/host/process_group.h"
#include "lockstep/mocks/sim/internal/recorder.h"
#include "lockstep/mocks/sim/internal/simulated_backend.h"
#include "lockstep/mocks/sim/internal/simulated_files.h"

namespace lockstep::test::internal {
namespace {

class SimulatedHost final : public Host {
 public:
  explicit SimulatedHost(Process& process)
      : process_(process), world_(process.world()), files_(process), recorder_(process) {}

  std::optional<std::string> env(const std::string& name) const override {
    const char* value = std::getenv(name.c_str());
    return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
  }
  void set_env(const std::string& name, const std::string& value) override {
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
  std::string host_name() const override { return process_.record.host; }
  bool interactive() const override { return world_.cluster.interactive; }
  int free_port() const override { return world_.rendezvous.free_port(process_.record.node); }

  std::chrono::nanoseconds now() const override { return world_.scheduler.now(); }
  void sleep_for(std::chrono::nanoseconds duration) override {
    if (!alive()) return;
    process_.record.sleeping_for = duration;
    if (process_.history) process_.history->on_sleep();
    world_.scheduler.sleep_for(duration);
    if (process_.history) process_.history->on_wake();
    process_.record.sleeping_for.reset();
  }

  int gpu_count() const override { return process_.gpus().device_count(); }
  GpuMemory gpu_memory(int index) const override {
    const GpuUsage usage = process_.gpus().usage(index);
    return {usage.allocated_bytes, usage.peak_bytes, usage.total_bytes};
  }

  void relaunch(const std::vector<Child>& children) override {
    if (!alive()) return;
    const Variables inherited = current_variables();
    for (const Child& child : children) {
      Variables env = child.variables;
      env.insert(inherited.begin(), inherited.end());
      Process::start(world_, {.node = process_.record.node,
                              .env = std::move(env),
                              .accessible_gpus = process_.accessible_gpus()});
    }
  }
  std::string spawn(const Spawn& spawn) override { return spawn_workers(process_, spawn); }
  bool replaying() const override { return process_.spawning.assignment.has_value(); }
  int run_command(const std::vector<std::string>& arguments) override {
    if (alive()) world_.commands.push_back(arguments);
    return 0;
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    const auto timeout = prepare_to_join(process_, options);
    std::shared_ptr<Group> group = world_.rendezvous.join(process_, options, timeout);
    if (!group) return nullptr;
    return adopt(c10::make_intrusive<SimulatedBackend>(std::move(group), options.rank, timeout));
  }

  ProcessGroupPtr new_group(const ProcessGroupPtr& parent,
                            const SubgroupOptions& options) override {
    const std::optional<int> rank = lockstep::internal::rank_in_subgroup(*parent, options);
    if (!rank) return nullptr;
    const auto found = backends_.find(parent->getGroupName());
    if (found == backends_.end()) {
      throw Error("A subgroup needs a parent that this process's simulated host has made.");
    }
    const std::string backend =
        options.backend.empty() ? parent->getBackendName() : options.backend;
    check_gpus_for(process_, backend);
    return adopt(found->second->subgroup(options.ranks, *rank,
                                         backend == "nccl" ? Rules::kNccl : Rules::kGloo));
  }

  void catch_signal(int signal, bool caught) override {
    if (caught) {
      process_.caught_signals.insert(signal);
    } else {
      process_.caught_signals.erase(signal);
    }
  }
  int take_signal() override { return std::exchange(process_.pending_signal, 0); }

  FileSystem& files() const override { return files_; }
  void print(std::string_view text) override {
    if (alive()) process_.record.output += text;
  }
  bool prints_to_terminal() const override { return false; }
  void warn(const Warning& warning) override {
    if (alive()) process_.record.warnings.push_back(warning);
  }
  Observer& observer() override { return recorder_; }

 private:
  bool alive() const { return world_.scheduler.check_alive(); }

  ProcessGroupPtr adopt(const c10::intrusive_ptr<SimulatedBackend>& backend) {
    ProcessGroupPtr group = make_process_group(backend);
    group->setGroupName(std::to_string(backends_.size()));
    backends_.emplace(group->getGroupName(), backend);
    return group;
  }

  Process& process_;
  World& world_;
  mutable SimulatedFiles files_;
  Recorder recorder_;
  /// By group name, which a mock that wraps a backend passes on.
  std::map<std::string, c10::intrusive_ptr<SimulatedBackend>> backends_;
};

}  // namespace

void check_gpus_for(const Process& process, const std::string& backend) {
  if (backend == "nccl" && process.gpus().device_count() == 0) {
    throw MisconfigurationError("NCCL needs a GPU, but this process sees none. Use gloo.");
  }
}

std::chrono::milliseconds prepare_to_join(Process& process, const ProcessGroupOptions& options) {
  const auto timeout = lockstep::internal::check_and_get_timeout(options);
  check_gpus_for(process, options.backend);
  ProcessRecord& record = process.record;
  if (!record.job) {  // A program that uses c10d without the Trainer.
    record.job = {.backend = options.backend,
                  .main_address = options.main_address,
                  .main_port = options.main_port,
                  .world_size = options.world_size,
                  .rank = options.rank,
                  .node_rank = record.node};
  }
  return timeout;
}

std::unique_ptr<Host> make_simulated_host(Process& process) {
  return std::make_unique<SimulatedHost>(process);
}

}  // namespace lockstep::test::internal
