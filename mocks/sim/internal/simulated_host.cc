#include "lockstep/mocks/sim/internal/simulated_host.h"

#include "lockstep/mocks/internal/rank/rank_host.h"
#include "lockstep/mocks/sim/internal/collectives.h"
#include "lockstep/mocks/sim/internal/simulated_backend.h"

namespace lockstep::test::internal {
namespace {

class SimulatedHost final : public RankHost {
 public:
  explicit SimulatedHost(SimulatedProcess& process)
      : RankHost(process, process.world().surroundings),
        process_(process),
        world_(process.world()) {}

  int free_port() const override { return world_.judge.rendezvous.free_port(process_.record.node); }

  std::chrono::nanoseconds now() const override { return world_.scheduler.now(); }
  std::chrono::system_clock::time_point time_of_day() const override {
    return std::chrono::system_clock::time_point(now());
  }
  void sleep_for(std::chrono::nanoseconds duration) override {
    if (!process_.check_alive()) return;
    process_.record.sleeping_for = duration;
    if (process_.lane_recorder) process_.lane_recorder->on_sleep();
    world_.scheduler.sleep_for(duration);
    if (process_.lane_recorder) process_.lane_recorder->on_wake();
    process_.record.sleeping_for.reset();
  }

  // Each rank making the same permutation of a dataset would be quadratic.
  at::Tensor same_on_every_rank(const std::string& key,
                                const std::function<at::Tensor()>& make) override {
    if (world_.made_for_all.first != key) world_.made_for_all = {key, make()};
    return world_.made_for_all.second;
  }

  void relaunch(const std::vector<Child>& children) override {
    if (!process_.check_alive()) return;
    const Variables inherited = current_variables();
    for (const Child& child : children) {
      Variables env = child.variables;
      env.insert(inherited.begin(), inherited.end());
      SimulatedProcess::start(world_, {.node = process_.record.node,
                                       .env = std::move(env),
                                       .accessible_gpus = process_.setup.accessible_gpus});
    }
  }
  std::string spawn(const Spawn& spawn) override { return spawn_workers(process_, spawn); }
  bool replaying() const override { return process_.spawning.assignment.has_value(); }
  std::function<void()> start_background(std::function<void()> work) override {
    return BackgroundTask::start(process_, *this, std::move(work));
  }
  int run_command(const std::vector<std::string>& arguments) override {
    if (process_.check_alive()) world_.commands.push_back(arguments);
    return 0;
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    const auto timeout = prepare_to_join(options);
    std::shared_ptr<Group> group = join_group(process_, options, timeout);
    if (!group) return nullptr;
    return adopt(c10::make_intrusive<SimulatedBackend>(std::move(group), options.rank, timeout));
  }

  void catch_signal(int signal, bool caught) override {
    if (caught) {
      process_.caught_signals.insert(signal);
    } else {
      process_.caught_signals.erase(signal);
    }
  }
  int take_signal() override { return std::exchange(process_.pending_signal, 0); }

 private:
  SimulatedProcess& process_;
  World& world_;
};

}  // namespace

std::unique_ptr<Host> make_simulated_host(SimulatedProcess& process) {
  return std::make_unique<SimulatedHost>(process);
}

}  // namespace lockstep::test::internal
