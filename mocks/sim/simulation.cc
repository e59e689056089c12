#include "lockstep/mocks/sim/simulation.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/mocks/report/internal/summary.h"
#include "lockstep/mocks/sim/internal/outside.h"
#include "lockstep/mocks/sim/internal/signals.h"
#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test {
namespace internal {
namespace {

Report run(World& world, std::chrono::milliseconds watchdog, GpuBacking backing, Outside* outside) {
  for (const Node& node : world.cluster.nodes) {
    world.gpus.push_back(
        std::make_shared<GpuNode>(GpuNodeOptions{.host_name = node.name,
                                                 .gpus = node.gpus,
                                                 .memory_bytes = world.cluster.gpu_memory_bytes,
                                                 .backing = backing,
                                                 .allocator = world.cluster.gpu_allocator}));
  }
  for (const ProcessSpec& spec : world.launch.processes) SimulatedProcess::start(world, spec);

  if (outside != nullptr) world.scheduler.when_idle([&] { outside->wait(world); });
  const Scheduler::Stop stop = world.scheduler.run();
  if (outside != nullptr) {
    world.scheduler.when_idle(nullptr);
    outside->conclude(world);
  }
  if (stop == Scheduler::Stop::kWatchdog) {
    Task* stuck = world.scheduler.stuck();
    const auto* background = dynamic_cast<BackgroundTask*>(stuck);
    (background != nullptr ? background->process() : static_cast<SimulatedProcess&>(*stuck))
        .fail({Outcome::kCrashed, watchdog_verdict(watchdog)});
  }

  Records records;
  for (const auto& process : world.processes) {
    process->note_gpu_memory();
    if (!process->spawning.stands_aside) records.push_back(&process->record);
  }
  const auto [outcome, message] =
      world.judge.verdict(records, stop == Scheduler::Stop::kTimeout || world.came_too_late);
  Attempt attempt{outcome, message};
  const ProcessRecord* cause = world.judge.first_failure();
  attempt.killed = cause != nullptr && cause->killed_by_signal;
  if (world.keeps_timeline) attempt.timeline = make_timeline(world, records);
  for (const auto& process : world.processes) {
    if (process->spawning.stands_aside && !process->spawning.caller)
      records.push_back(&process->record);
  }
  Report report{.seed = world.seed,
                .outcome = outcome,
                .message = message,
                .commands = world.commands,
                .virtual_seconds = std::chrono::duration<double>(world.scheduler.now()).count(),
                .trace_digest = fmt::format("{:016x}", world.scheduler.trace().value())};
  report.findings = world.judge.checks.findings();
  report.attempts.push_back(std::move(attempt));
  for (const Assertion& failed : world.assertions) assertion_hooks.report(failed);
  summarize(std::move(records), world.cluster, world.launch, report);
  return report;
}

}  // namespace

Report simulate_with(Outside* outside, const Cluster& cluster, const Launch& launch,
                     const std::function<void()>& program, const SimulationOptions& options) {
  World world{.cluster = cluster,
              .launch = launch,
              .program = program,
              .seed = options.seed,
              .surroundings = {cluster.interactive, options.working_directory, launch.files},
              .has_checks = options.checks,
              .keeps_timeline = options.timeline,
              .scheduler = Scheduler(options.seed, options.watchdog),
              .judge = Judge(cluster, launch)};
  schedule_time_limit(world, options.elapsed);
  protect_real_environment();
  // With more, each rank would grow a thread pool, and sums would depend on the machine's cores.
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const auto clean_up = c10::make_scope_exit([&] {
    world.scheduler.finish();
    at::set_num_threads(threads);
  });
  return run(world, options.watchdog, options.gpus, outside);
}

}  // namespace internal

Report simulate(const Cluster& cluster, const Launch& launch, const std::function<void()>& program,
                const SimulationOptions& options) {
  return internal::simulate_with(nullptr, cluster, launch, program, options);
}

}  // namespace lockstep::test
