#include "lockstep/mocks/process/internal/supervised_host.h"

#include <iostream>

#include "lockstep/framework/host/internal/nccl.h"
#include "lockstep/mocks/internal/rank/rank_host.h"
#include "lockstep/mocks/process/internal/gated_backend.h"
#include "lockstep/mocks/process/internal/real_gpus.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::current_variables;

class SupervisedHost final : public RankHost {
 public:
  SupervisedHost(SupervisedProcess& process, const Briefing& briefing, Host& real_host)
      : RankHost(process, briefing.surroundings),
        process_(process),
        real_host_(real_host),
        network_(real_host),
        assignment_(briefing.assignment) {}

  int free_port() const override { return process_.ask(message::FreePort()); }

  // A sleep is skipped once every other rank waits, so real time and skipped time add up.
  std::chrono::nanoseconds now() const override {
    return std::chrono::steady_clock::now().time_since_epoch() +
           process_.ask(message::SkippedTime());
  }
  void sleep_for(std::chrono::nanoseconds duration) override {
    process_.ask(message::Sleep{duration});
  }

  GpuMemory gpu_memory(int index) const override {
    if (process_.mode() != RunMode::kGpu) return RankHost::gpu_memory(index);
    lockstep::internal::free_cublas_workspaces();  // Virtual GPUs have none.
    return real_host_.gpu_memory(process_.shares_gpu() ? 0 : index);
  }

  void relaunch(const std::vector<Child>& children) override {
    process_.tell(message::Relaunch{current_variables(), children});
  }

  void begin_replay() { replay_scope_ = make_replay_scope(); }
  bool replaying() const override { return assignment_.has_value(); }
  std::string spawn(const Spawn& spawn) override {
    if (assignment_ && calls_replayed_ < assignment_->earlier.size()) {
      return assignment_->earlier[calls_replayed_++].result();
    }
    if (assignment_) work_and_finish(spawn, *std::exchange(assignment_, std::nullopt));
    std::string input = spawn.input();
    process_.record.job.reset();
    return process_.ask(
        message::SpawnWorkers{current_variables(), spawn.workers, std::move(input)});
  }

  int run_command(const std::vector<std::string>& arguments) override {
    return process_.ask(message::RunCommand{arguments});
  }

  ProcessGroupPtr init_process_group(const ProcessGroupOptions& options) override {
    const auto timeout = prepare_to_join(options);
    const auto [id, port] =
        process_.ask(message::Join{options, options.rank == 0 ? network_.listen() : 0});
    const auto backend =
        c10::make_intrusive<GatedBackend>(process_, network_, id, rules_of(options.backend),
                                          options.rank, options.world_size, timeout);
    backend->connect(port);
    return adopt(backend);
  }

  // A signal is either real, or one that a fake launcher has sent to the stand-in.
  void catch_signal(int signal, bool caught) override {
    real_host_.catch_signal(signal, caught);
    process_.tell(message::CatchSignal{signal, caught});
  }
  int take_signal() override {
    const int real = real_host_.take_signal();
    return real != 0 ? real : process_.ask(message::TakeSignal());
  }

 private:
  [[noreturn]] void work_and_finish(const Spawn& spawn,
                                    const lockstep::internal::Assignment& assignment) {
    replay_scope_.reset();
    take_over_record(process_.ask(message::ReachCall()), process_.record);
    for (const auto& [name, value] : assignment.child.variables) set_env(name, value);
    process_.finish_with([&] { return spawn.work(assignment.input); });
  }

  SupervisedProcess& process_;
  Host& real_host_;
  LoopbackNetwork network_;
  std::optional<lockstep::internal::Assignment> assignment_;  ///< Until a worker reaches its call.
  size_t calls_replayed_ = 0;
  std::shared_ptr<void> replay_scope_;
};

SupervisedProcess* own_process = nullptr;

}  // namespace

void run_supervised(const Briefing& briefing, std::shared_ptr<GpuNode> node, Channel& channel,
                    Host& real_host, const std::function<void()>& program) {
  SupervisedProcess process(briefing.setup, std::move(node), briefing.mode,
                            briefing.real_gpus.shared, channel);
  own_process = &process;
  std::set_terminate([] { own_process->die(describe_termination()); });
  std::cout.rdbuf(process.output());
  const auto from_other_threads = process.intercept_assertions(/*of_all_threads=*/true);
  SupervisedHost host(process, briefing, real_host);
  process.enter(host, [&] {
    if (host.replaying()) host.begin_replay();
    process.finish_with([&] {
      if (briefing.mode == RunMode::kGpu) claim_real_gpus(process, briefing.real_gpus);
      program();
      return std::string();
    });
  });
}

}  // namespace lockstep::test::internal
