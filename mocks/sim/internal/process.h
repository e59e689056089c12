// A simulated process: one call of the program, on a thread with its own globals, GPUs and host.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lockstep/mocks/internal/checks/probe.h"
#include "lockstep/mocks/report/internal/process_record.h"
#include "lockstep/mocks/sim/internal/history.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/mocks/sim/internal/workers.h"
#include "lockstep/mocks/sim/internal/world.h"

namespace lockstep::test::internal {

/// Something that a process has started and may wait for.
struct Pending {
  CallSummary summary;
  Time deadline{};
  bool done = false;
};

class Supervision;

class Process final : public Task {
 public:
  using Note = void (*)(Process& process, const std::string& bytes);

  /// Adds a process to the world, to run when the scheduler picks it.
  static Process& start(World& world, const ProcessSpec& spec);
  /// The process of the calling thread. Throws Error on any other thread.
  static Process& current();

  Process(World& world, const ProcessSpec& spec);

  World& world() const { return world_; }
  GpuProcess& gpus() const { return *gpus_; }
  const std::optional<std::vector<int>>& accessible_gpus() const { return accessible_gpus_; }

  /// Notes an operation that the process must see done before it can exit.
  void track(std::shared_ptr<Pending> pending);
  void wait_for(const Pending& pending);
  /// Marks an operation of this process as done, and wakes the process if it was waiting for it.
  void complete(Pending& pending);

  /// Passes on what the probe has seen.
  void observe(const Observation& observation);

  /// Records why the process ends. Only the first reason counts.
  void fail(Failure failure);
  /// Ends the process as an uncaught signal would.
  void kill(const std::string& reason);
  /// The same, for the calling process.
  [[noreturn]] void die(const std::string& reason);
  /// Brings the record's GPU figures up to date.
  void note_gpu_memory();

  /// Calls `note` where the whole job is known: here, or from a real process in its supervisor, on
  /// the process that stands for it there.
  void tell_job(Note note, const std::string& bytes);
  /// Lets a supervisor see the record as it is now, in case the process crashes.
  void publish() const;
  /// While the result lives, failed assertions go to the world, with this process's rank.
  std::shared_ptr<void> intercept_assertions(bool of_all_threads);

  /// Null unless this is the copy that lives in a real process, where no other can be reached.
  Supervision* supervision = nullptr;
  ProcessRecord record;
  std::unique_ptr<Probe> probe;  ///< Null if the checks are off.
  Spawning spawning;
  /// Says what is about to touch a GPU, for the record of first touches.
  std::string_view activity;
  std::set<int> caught_signals;
  int pending_signal = 0;
  /// If there are any, it dies in its next checkpoint, once it has called them.
  std::vector<std::function<void()>> before_death_in_checkpoint;
  /// Null unless a timeline was asked for.
  const std::unique_ptr<History> history;

 private:
  void run() override;
  void on_enter() override { globals_.swap(); }
  void on_leave() override { globals_.swap(); }
  void on_terminate() override;
  void note_first_touch(int gpu);

  World& world_;
  std::optional<std::vector<int>> accessible_gpus_;
  ProcessGlobals globals_;
  std::shared_ptr<GpuProcess> gpus_;
  std::vector<std::shared_ptr<Pending>> unfinished_;
  const Pending* awaited_ = nullptr;
};

/// A real process's way to its supervisor.
class Supervision {
 public:
  virtual ~Supervision() = default;

  virtual void publish() = 0;
  virtual void call_supervisor(Process::Note note, const std::string& bytes) = 0;
};

/// Why a process that made no progress for so long was stopped.
std::string watchdog_verdict(std::chrono::milliseconds watchdog);

}  // namespace lockstep::test::internal
