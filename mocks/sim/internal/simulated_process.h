// A rank on a thread of the simulator: one call of the program, with its own globals and host.
#pragma once

#include <set>

#include "lockstep/mocks/internal/rank/call.h"
#include "lockstep/mocks/internal/rank/posted_call.h"
#include "lockstep/mocks/internal/rank/rank.h"
#include "lockstep/mocks/sim/internal/background_task.h"
#include "lockstep/mocks/sim/internal/lane_recorder.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/mocks/sim/internal/spawned_calls.h"
#include "lockstep/mocks/sim/internal/world.h"

namespace lockstep::test::internal {

/// A call that a process has started and may wait for.
struct Pending : Request {
  Call call{};  ///< Without its tensors once it is done.
  Group* group = nullptr;
  Time deadline{};
  Time poll_interval = std::chrono::microseconds(1);
  bool done = false;
  /// Those that wait for it to be done, and its own if that waits for it to connect.
  std::vector<std::list<HeldMatch>::iterator> holds_up;
  std::optional<std::list<HeldMatch>::iterator> own_match;
  int source = -1;  ///< Of a completed recv.
  std::exception_ptr error;
  /// Set for the call of a real process, which is told of it by this once it is done.
  std::function<void(const Pending&)> release;
};

class SimulatedProcess final : public Rank, public Task {
 public:
  /// Adds a process to the world, to run when the scheduler picks it.
  static SimulatedProcess& start(World& world, const ProcessSpec& spec);
  static SimulatedProcess& current() { return static_cast<SimulatedProcess&>(Rank::current()); }

  SimulatedProcess(World& world, const ProcessSpec& spec);

  World& world() const { return world_; }

  /// Notes a call that the process has started.
  void track(std::shared_ptr<Pending> pending);
  /// The call of this process that has that id, or null if it is done.
  std::shared_ptr<Pending> unfinished(int64_t id) const;
  void wait_for(Pending& pending, const Waiting& how = {});
  /// A loop that polls must let the other ranks run, and must reach its timeout if they never come.
  void poll(Pending& pending);
  /// Marks an operation of this process as done, and wakes the process if it was waiting for it.
  void complete(Pending& pending);

  /// Likewise for a call whose communicator has been made.
  void note_connected(Pending& pending);

  /// Ends the wait in wait_for, if there is one, whether or not its call is done.
  void stop_waiting();

  /// Records why the process ends. Only the first reason counts.
  void fail(Failure failure);
  /// Ends the process as an uncaught signal would.
  void kill(const std::string& reason);
  /// Brings the record's GPU figures and races up to date.
  void note_gpu_memory();

  bool check_alive() override { return world_.scheduler.check_alive(); }
  void note_progress() override;
  void yield() override { world_.scheduler.yield(); }
  void observe(const Observation& observation) override {
    world_.judge.checks.add(record.rank(), observation);
  }
  void report(const Assertion& failed) override;
  void raise_signal(int signal) override;
  [[noreturn]] void die(const std::string& reason) override;

  /// Several of its threads may be waiting, so news of any call ends the wait for one.
  bool has_threads = false;
  Spawning spawning;
  std::vector<std::unique_ptr<BackgroundTask>> background_tasks;
  std::set<int> caught_signals;
  int pending_signal = 0;
  /// Null unless a timeline was asked for.
  const std::unique_ptr<LaneRecorder> lane_recorder;

 private:
  friend class BackgroundTask;

  void run() override;
  void run_program();
  void on_enter() override;
  void on_leave() override;
  void on_terminate() override { fail({Outcome::kCrashed, describe_termination()}); }
  void on_kill() override;

  /// Ends the call with the backend's error if a partner has died, and says whether it did.
  bool lose_partner(Pending& pending);

  World& world_;
  ProcessGlobals globals_;
  std::map<int64_t, std::shared_ptr<Pending>> unfinished_;  ///< By id.
  Pending* awaited_ = nullptr;
  Waiting waiting_;
};

/// Why a process that made no progress for so long was stopped.
std::string watchdog_verdict(std::chrono::milliseconds watchdog);

}  // namespace lockstep::test::internal
