#include "lockstep/mocks/sim/internal/spawned_calls.h"

#include <algorithm>

#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {
namespace {

using lockstep::internal::Assignment;
using lockstep::internal::CallOutcome;

/// A rank's report covers all the spawned calls of its job.
void inherit(ProcessRecord& record, const ProcessRecord& earlier) {
  record.gpus_touched = earlier.gpus_touched;
  record.barrier_devices = earlier.barrier_devices;
  record.peak_gpu_bytes = earlier.peak_gpu_bytes;
  record.step = earlier.step;
  record.weights_digest = earlier.weights_digest;
  record.weights = earlier.weights;
  record.warnings = earlier.warnings;
  record.output = earlier.output;
  if (!earlier.weights_digest.empty()) record.gpu_bytes_at_exit = earlier.gpu_bytes_at_exit;
}

[[noreturn]] void work_and_exit(SimulatedProcess& worker, const Spawn& spawn) {
  Spawning& own = worker.spawning;
  const Assignment assignment = *std::exchange(own.assignment, std::nullopt);
  own.replay_scope.reset();
  worker.record.output.clear();
  worker.record.warnings.clear();
  if (own.predecessor != nullptr) inherit(worker.record, own.predecessor->record);
  try {
    for (const auto& [name, value] : assignment.child.variables)
      ::setenv(name.c_str(), value.c_str(), 1);
    own.outcome = CallOutcome::of_result(spawn.work(assignment.input));
    worker.finish_calls();
    worker.record.finished = true;
  } catch (const Killed&) {
    own.replay_scope = make_replay_scope();
    throw;
  } catch (...) {
    own.outcome = CallOutcome::of_failure(assignment.child.rank, std::current_exception());
    worker.fail(classify(std::current_exception()));
  }
  own.replay_scope = make_replay_scope();
  worker.note_gpu_memory();
  worker.world().scheduler.kill(worker);
  throw Killed();
}

void start_workers(SimulatedProcess& caller, const Spawn& spawn) {
  Spawning& own = caller.spawning;
  const std::string input = spawn.input();
  const std::vector<SimulatedProcess*> earlier = std::exchange(own.workers, {});
  for (SimulatedProcess* worker : earlier) worker->spawning.stands_aside = true;
  for (const Child& child : spawn.workers) {
    SimulatedProcess& worker =
        SimulatedProcess::start(caller.world(), {.node = caller.record.node,
                                                 .env = current_variables(),
                                                 .accessible_gpus = caller.setup.accessible_gpus});
    worker.spawning.caller = &caller;
    worker.spawning.assignment = {own.history, input, child};
    if (own.workers.size() < earlier.size())
      worker.spawning.predecessor = earlier[own.workers.size()];
    own.workers.push_back(&worker);
  }
}

/// Returns the worker that failed first, or null.
SimulatedProcess* wait_for_workers(SimulatedProcess& caller) {
  World& world = caller.world();
  const std::vector<SimulatedProcess*>& workers = caller.spawning.workers;
  const auto finished = [](const SimulatedProcess* worker) { return worker->record.finished; };
  const auto failed = [](const SimulatedProcess* worker) {
    return worker->record.failure.has_value();
  };
  while (!std::ranges::all_of(workers, finished) && std::ranges::none_of(workers, failed)) {
    caller.spawning.waiting = true;
    world.scheduler.block(Time::max());
    caller.spawning.waiting = false;
    if (caller.record.killed) break;
  }
  if (std::ranges::none_of(workers, failed)) return nullptr;
  // As for real, the others get a moment. The report then shows where they are left waiting.
  world.scheduler.sleep_for(std::chrono::milliseconds(200));
  for (SimulatedProcess* worker : workers) {
    worker->note_gpu_memory();
    world.scheduler.kill(*worker);
  }
  const auto first =
      std::ranges::find(workers, world.judge.first_failure(),
                        [](const SimulatedProcess* worker) { return &worker->record; });
  if (first == workers.end()) return *std::ranges::find_if(workers, failed);
  world.judge.withdraw_blame();  // Unless the caller lets the exception pass.
  return *first;
}

}  // namespace

std::string spawn_workers(SimulatedProcess& process, const Spawn& spawn) {
  Spawning& own = process.spawning;
  if (own.assignment && own.history.size() < own.assignment->earlier.size()) {
    return own.history.emplace_back(own.assignment->earlier[own.history.size()]).result();
  }
  process.world().scheduler.check_alive();
  if (own.assignment) work_and_exit(process, spawn);

  start_workers(process, spawn);
  own.stands_aside = true;
  process.record.job.reset();
  own.failed_worker = wait_for_workers(process);
  const SimulatedProcess& speaker =
      own.failed_worker != nullptr ? *own.failed_worker : *own.workers.front();
  const auto death = [&] {
    const auto& failure = speaker.record.failure;
    return CallOutcome::of_failure(speaker.record.rank(), failure ? failure->message : "");
  };
  return own.history.emplace_back(speaker.spawning.outcome ? *speaker.spawning.outcome : death())
      .result();
}

bool passes_on_workers_failure(SimulatedProcess& process) {
  const Spawning& own = process.spawning;
  if (own.failed_worker == nullptr ||
      classify(std::current_exception()).message != own.history.back().encoded.substr(1)) {
    return false;
  }
  World& world = process.world();
  world.judge.blame(own.failed_worker->record);
  world.scheduler.stop_clock();
  return true;
}

void on_process_end(SimulatedProcess& process) {
  Spawning& own = process.spawning;
  own.replay_scope.reset();
  if (own.caller != nullptr && own.caller->spawning.waiting)
    process.world().scheduler.wake(*own.caller);
  if (own.workers.empty()) return;
  if (process.record.failure) own.stands_aside = false;
  if (!process.record.finished) return;
  // The caller has dealt with whatever happened to its workers.
  for (SimulatedProcess* worker : own.workers) {
    worker->record.failure.reset();
    worker->record.finished = true;
  }
  own.workers.front()->record.output += process.record.output;
}

}  // namespace lockstep::test::internal
