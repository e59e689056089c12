#include "lockstep/mocks/sim/internal/process.h"

#include <csignal>
#include <cstdlib>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/internal/spawn_messages.h"
#include "lockstep/mocks/sim/internal/observation_fields.h"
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

std::optional<std::string> visible_devices() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

}  // namespace

Process& Process::start(World& world, const ProcessSpec& spec) {
  Process& process = *world.processes.emplace_back(std::make_unique<Process>(world, spec));
  world.scheduler.add(process);
  return process;
}

Process& Process::current() {
  Task* task = Scheduler::current();
  if (task == nullptr) {
    throw Error(
        "This thread is not a simulated process. The simulator does not schedule threads that the "
        "program starts, and a process group or host of a run cannot be used after it.");
  }
  return static_cast<Process&>(*task);
}

Process::Process(World& world, const ProcessSpec& spec)
    : record{.index = static_cast<int>(world.processes.size()),
             .node = spec.node,
             .host = world.cluster.nodes.at(spec.node).name},
      history(world.keeps_history ? std::make_unique<History>(*this) : nullptr),
      world_(world),
      accessible_gpus_(spec.accessible_gpus),
      globals_(spec.env, seed_of_next_process(world, "cpu"), record.output),
      gpus_(std::make_shared<GpuProcess>(
          world.gpus[spec.node],
          GpuProcessOptions{.accessible = spec.accessible_gpus,
                            .visible_devices = visible_devices,
                            .seed = seed_of_next_process(world, "gpu"),
                            .on_first_touch = [this](int gpu) { note_first_touch(gpu); }})) {
  if (!world.checks) return;
  probe = std::make_unique<Probe>(
      Probe::Outlets{.observe = [this](const Observation& observation) { observe(observation); },
                     .warn = [this](const Warning& warning) { record.warnings.push_back(warning); },
                     .gpu_bytes = [this] { return gpus_->allocated_bytes(); }});
}

void Process::observe(const Observation& observation) {
  if (supervision == nullptr) return world_.checks->add(record.rank(), observation);
  tell_job(
      [](Process& proxy, const std::string& bytes) { proxy.observe(unpack<Observation>(bytes)); },
      pack(observation));
}

void Process::note_first_touch(int gpu) {
  if (killed()) return;
  const Label& label = current_label();
  std::string cause = activity.empty() ? "with a tensor" : fmt::format("during {}", activity);
  if (const std::string site = describe_site(label.site); !site.empty()) cause += " at " + site;
  if (record.step >= 0) cause += fmt::format(" in step {}", record.step);
  record.gpus_touched.emplace(gpu, std::move(cause));
}

void Process::run() {
  at::internal::lazy_init_num_threads();
  const ScopedGpuProcess gpu_scope(gpus_);
  const std::unique_ptr<Host> host = make_simulated_host(*this);
  const ScopedHost host_scope(*host);
  const auto assertions = intercept_assertions(/*of_all_threads=*/false);
  if (spawning.assignment) spawning.replay_scope = make_replay_scope();
  const auto leave = c10::make_scope_exit([this] { on_process_end(*this); });
  try {
    world_.program();
    if (probe && !killed()) probe->flush();
    if (spawning.assignment) throw Error(lockstep::internal::kWorkerNeverArrived);
    for (const auto& pending : std::exchange(unfinished_, {})) wait_for(*pending);
    if (!killed()) record.finished = true;
  } catch (const Killed&) {
    throw;
  } catch (...) {
    if (probe && !killed()) probe->flush();
    if (!passes_on_workers_failure(*this)) fail(classify(std::current_exception()));
  }
  unfinished_.clear();
}

void Process::on_terminate() {
  const std::exception_ptr exception = std::current_exception();
  fail({Outcome::kCrashed,
        "It called std::terminate. " + (exception ? classify(exception).message : "")});
}

void Process::track(std::shared_ptr<Pending> pending) {
  std::erase_if(unfinished_, [](const auto& each) { return each->done; });
  if (history) history->on_post(pending);
  unfinished_.push_back(std::move(pending));
}

void Process::wait_for(const Pending& pending) {
  if (pending.done || !world_.scheduler.check_alive()) return;
  record.waiting_in = pending.summary;
  awaited_ = &pending;
  world_.scheduler.block(pending.deadline);
}

void Process::complete(Pending& pending) {
  pending.done = true;
  if (history) history->on_complete(pending);
  if (awaited_ != &pending) return;
  awaited_ = nullptr;
  record.waiting_in.reset();
  world_.scheduler.wake(*this);
}

void Process::fail(Failure failure) {
  if (killed() || record.failure) return;
  record.failure = std::move(failure);
  if (history && !record.killed_by_signal) history->mark("error");
  if (!world_.has_cause()) world_.first_failure = &record;
  if (spawning.caller == nullptr) world_.scheduler.stop_clock();  // A caller may handle it.
}

void Process::kill(const std::string& reason) {
  record.killed_by_signal = true;
  note_gpu_memory();
  fail({Outcome::kCrashed, reason});
  world_.scheduler.kill(*this);
}

void Process::die(const std::string& reason) {
  if (supervision != nullptr) {
    tell_job([](Process& proxy, const std::string& text) { proxy.die(text); }, reason);
    ::raise(SIGKILL);
  }
  kill(reason);
  throw Killed();
}

void Process::note_gpu_memory() {
  if (killed()) return;
  record.peak_gpu_bytes = std::max(record.peak_gpu_bytes, gpus_->peak_bytes());
  if (!record.gpu_bytes_at_exit) record.gpu_bytes_at_exit = gpus_->allocated_bytes();
}

void Process::tell_job(Note note, const std::string& bytes) {
  supervision != nullptr ? supervision->call_supervisor(note, bytes) : note(*this, bytes);
}

void Process::publish() const {
  if (supervision != nullptr) supervision->publish();
}

std::shared_ptr<void> Process::intercept_assertions(bool of_all_threads) {
  if (assertion_hooks.intercept == nullptr) return nullptr;
  return assertion_hooks.intercept(of_all_threads, [this](const Assertion& failed) {
    tell_job(
        [](Process& process, const std::string& bytes) {
          if (process.killed()) return;
          Assertion& kept = process.world().assertions.emplace_back(unpack<Assertion>(bytes));
          kept.message = fmt::format("On {} {}:\n{}", process.record.job ? "rank" : "process",
                                     process.record.rank(), kept.message);
        },
        pack(failed));
  });
}

std::string watchdog_verdict(std::chrono::milliseconds watchdog) {
  return fmt::format(
      "The watchdog stopped it after {} s of wall-clock time without a collective or a training "
      "batch. Look for an endless loop, or a wait on something that only another rank could do.",
      std::chrono::duration<double>(watchdog).count());
}

}  // namespace lockstep::test::internal
