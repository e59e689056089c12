#include "lockstep/mocks/sim/internal/simulated_process.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/spawn_messages.h"
#include "lockstep/mocks/sim/internal/signals.h"
#include "lockstep/mocks/sim/internal/simulated_host.h"

namespace lockstep::test::internal {
namespace {

// Differs between processes, as the seeds of real ones do, so that forgotten seeding shows.
uint64_t seed_of_next_process(const World& world, std::string_view generator) {
  return lockstep::internal::Digest()
      .add(world.seed)
      .add(world.processes.size())
      .add(generator)
      .value();
}

}  // namespace

SimulatedProcess& SimulatedProcess::start(World& world, const ProcessSpec& spec) {
  SimulatedProcess& process =
      *world.processes.emplace_back(std::make_unique<SimulatedProcess>(world, spec));
  world.scheduler.add(process);
  return process;
}

SimulatedProcess::SimulatedProcess(World& world, const ProcessSpec& spec)
    : Rank({.index = static_cast<int>(world.processes.size()),
            .node = spec.node,
            .host = world.cluster.nodes.at(spec.node).name,
            .accessible_gpus = spec.accessible_gpus,
            .gpu_seed = seed_of_next_process(world, "gpu"),
            .checks = world.has_checks},
           world.gpus.at(spec.node)),
      lane_recorder(world.keeps_timeline ? std::make_unique<LaneRecorder>(*this) : nullptr),
      world_(world),
      globals_(spec.env, seed_of_next_process(world, "cpu"), output()) {}

void SimulatedProcess::run() {
  at::internal::lazy_init_num_threads();
  enter(*make_simulated_host(*this), [this] { run_program(); });
}

void SimulatedProcess::run_program() {
  if (spawning.assignment) spawning.replay_scope = make_replay_scope();
  const auto leave = c10::make_scope_exit([this] { on_process_end(*this); });
  try {
    world_.program();
    if (probe && !record.killed) probe->flush();
    if (spawning.assignment) throw Error(lockstep::internal::kWorkerNeverArrived);
    for (const auto& pending : std::exchange(unfinished_, {})) wait_for(*pending);
    if (!record.killed) record.finished = true;
  } catch (const Killed&) {
    throw;
  } catch (...) {
    if (probe && !record.killed) probe->flush();
    if (!passes_on_workers_failure(*this)) fail(classify(std::current_exception()));
  }
  unfinished_.clear();
}

void SimulatedProcess::track(std::shared_ptr<Pending> pending) {
  std::erase_if(unfinished_, [](const auto& each) { return each->done; });
  if (lane_recorder) lane_recorder->on_post(pending);
  unfinished_.push_back(std::move(pending));
}

void SimulatedProcess::wait_for(Pending& pending, std::chrono::milliseconds timeout) {
  if (pending.done || !world_.scheduler.check_alive()) return;
  record.waiting_in = pending.summary;
  awaited_ = &pending;
  if (timeout != kNoTimeout) pending.deadline = world_.scheduler.now() + timeout;
  world_.scheduler.block(pending.deadline);
}

void SimulatedProcess::poll(Pending& pending) {
  if (world_.scheduler.now() >= pending.deadline) return wait_for(pending);
  world_.scheduler.sleep_for(pending.poll_interval);
  pending.poll_interval = std::min<Time>(2 * pending.poll_interval, std::chrono::seconds(1));
}

void SimulatedProcess::complete(Pending& pending) {
  pending.done = true;
  if (lane_recorder) lane_recorder->on_complete(pending);
  if (awaited_ != &pending) return;
  awaited_ = nullptr;
  record.waiting_in.reset();
  world_.scheduler.wake(*this);
}

void SimulatedProcess::fail(Failure failure) {
  if (record.killed || record.failure) return;
  record.failure = std::move(failure);
  if (lane_recorder && !record.killed_by_signal) lane_recorder->mark("error");
  world_.judge.blame(record);
  if (spawning.caller == nullptr) world_.scheduler.stop_clock();  // A caller may handle it.
}

void SimulatedProcess::kill(const std::string& reason) {
  record.killed_by_signal = true;
  note_gpu_memory();
  fail({Outcome::kCrashed, reason});
  world_.scheduler.kill(*this);
}

void SimulatedProcess::die(const std::string& reason) {
  kill(reason);
  throw Killed();
}

void SimulatedProcess::note_gpu_memory() {
  if (record.killed) return;
  record.peak_gpu_bytes = std::max(record.peak_gpu_bytes, gpus().peak_bytes());
  if (!record.gpu_bytes_at_exit) record.gpu_bytes_at_exit = gpus().allocated_bytes();
}

void SimulatedProcess::note_progress() {
  world_.scheduler.note_progress();
  if (lane_recorder) lane_recorder->sample_memory();
}

void SimulatedProcess::report(const Assertion& failed) {
  if (record.killed) return;
  world_.assertions.emplace_back(failed).message =
      fmt::format("On {} {}:\n{}", record.job ? "rank" : "process", record.rank(), failed.message);
}

void SimulatedProcess::raise_signal(int signal) {
  deliver_signal(*this, signal);
  check_alive();
}

std::string watchdog_verdict(std::chrono::milliseconds watchdog) {
  return fmt::format(
      "The watchdog stopped it after {} s of wall-clock time without a collective or a training "
      "batch. Look for an endless loop, or a wait on something that only another rank could do.",
      std::chrono::duration<double>(watchdog).count());
}

}  // namespace lockstep::test::internal
