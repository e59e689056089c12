#include "lockstep/mocks/sim/internal/simulated_process.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/spawn_messages.h"
#include "lockstep/mocks/gpu/internal/process.h"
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
    finish_calls();
    if (!record.killed) record.finished = true;
  } catch (const Killed&) {
    throw;
  } catch (...) {
    if (probe && !record.killed) probe->flush();
    if (!passes_on_workers_failure(*this)) fail(classify(std::current_exception()));
  }
}

void SimulatedProcess::on_enter() {
  globals_.swap();
  gpu_state().host_watch().pause(false);
}

void SimulatedProcess::on_leave() {
  gpu_state().host_watch().pause(true);
  globals_.swap();
}

void SimulatedProcess::on_kill() {
  record.killed = true;
  for (const auto& task : background_tasks) world_.scheduler.kill(*task);
}

void SimulatedProcess::track(std::shared_ptr<Pending> pending) {
  if (lane_recorder) lane_recorder->on_post(pending);
  const int64_t id = pending->id;
  unfinished_.emplace_hint(unfinished_.end(), id, std::move(pending));
}

std::shared_ptr<Pending> SimulatedProcess::unfinished(int64_t id) const {
  const auto found = unfinished_.find(id);
  return found == unfinished_.end() ? nullptr : found->second;
}

void SimulatedProcess::wait_for(Pending& pending, const Waiting& how) {
  if (pending.done || (how.only_to_connect && !pending.connects)) return;
  if (!world_.scheduler.check_alive() || (how.notices_death && lose_partner(pending))) return;
  record.waiting_in = pending.summary;
  record.connecting = how.only_to_connect;
  awaited_ = &pending;
  waiting_ = how;
  if (how.notices_death) ++world_.watching_for_deaths;
  if (how.timeout != kNoTimeout) pending.deadline = world_.scheduler.now() + how.timeout;
  world_.scheduler.block(pending.deadline);
}

void SimulatedProcess::poll(Pending& pending) {
  if (pending.group->rules() == Rules::kGloo && lose_partner(pending)) return;
  if (world_.scheduler.now() >= pending.deadline) return wait_for(pending);
  world_.scheduler.sleep_for(pending.poll_interval);
  pending.poll_interval = std::min<Time>(2 * pending.poll_interval, std::chrono::seconds(1));
}

void SimulatedProcess::stop_waiting() {
  if (awaited_ == nullptr) return;
  if (waiting_.notices_death) --world_.watching_for_deaths;
  awaited_ = nullptr;
  record.waiting_in.reset();
  record.connecting = false;
  world_.scheduler.wake(*this);
}

void SimulatedProcess::complete(Pending& pending) {
  pending.done = true;
  pending.call.inputs.clear();
  pending.call.outputs.clear();
  if (pending.release) pending.release(pending);
  if (awaited_ == &pending || has_threads) stop_waiting();
  unfinished_.erase(pending.id);
}

void SimulatedProcess::note_connected(Pending& pending) {
  pending.connects = false;
  if ((awaited_ == &pending && waiting_.only_to_connect) || has_threads) stop_waiting();
}

bool SimulatedProcess::lose_partner(Pending& pending) {
  const ProcessRecord* dead = world_.has_deaths ? pending.group->dead_partner(pending) : nullptr;
  if (dead == nullptr || record.killed) return false;
  if (!record.lost_partner_in) record.lost_partner_in = pending.summary;
  const std::string message =
      fmt::format("Connection closed by peer: {} needs rank {}, which has died.",
                  describe_call(pending.summary), dead->rank());
  pending.error =
      pending.group->rules() == Rules::kGloo
          ? std::make_exception_ptr(std::runtime_error(message))
          : std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, message));
  complete(pending);
  return true;
}

void SimulatedProcess::fail(Failure failure) {
  if (record.killed || record.failure) return;
  record.failure = std::move(failure);
  if (lane_recorder && !record.killed_by_signal && !record.lost_partner_in)
    lane_recorder->mark("error");
  world_.judge.blame(record);
  if (spawning.caller == nullptr) world_.scheduler.stop_clock();  // A caller may handle it.
  world_.has_deaths = true;
  for (const auto& other : world_.processes) {
    if (world_.watching_for_deaths == 0) break;
    if (other.get() != this && other->awaited_ != nullptr && other->waiting_.notices_death)
      other->lose_partner(*other->awaited_);
  }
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
  note_races();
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
