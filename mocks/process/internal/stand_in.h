// Stands for a real process in the simulation, and does there whatever that one asks for. So
// spawning, signals and time are the simulator's own, and the judge sees no difference.
#pragma once

#include "lockstep/mocks/process/internal/fork.h"
#include "lockstep/mocks/process/internal/messages.h"
#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {

class Supervisor;

class StandIn {
 public:
  /// Replies to AwaitTask, in the process that keeps a pool.
  static inline std::function<std::string(SimulatedProcess&, const message::AwaitTask&)> next_task;

  /// Starts the real process, which runs `main`. It must be called on the thread of `process`.
  StandIn(Supervisor& supervisor, SimulatedProcess& process, const Fork::Main& main)
      : supervisor_(supervisor), process_(process), fork_(main) {}

  /// Handles messages until the process has finished, and returns what it finished with.
  std::string serve();

 private:
  friend class Supervisor;

  template <typename Message>
  void dispatch(const Message& message, int64_t id);
  void answer(const message::Answer& answer) { fork_.channel().send(pack(answer)); }

  void handle(const message::Publish& /*message*/) {}
  void handle(const message::Finish& message) { result_ = message.result; }
  void handle(const message::Fail& message);
  void handle(const message::Die& message) { process_.die(message.reason); }
  void handle(const Observation& observation) { process_.observe(observation); }
  void handle(const Assertion& failed) { process_.report(failed); }
  int handle(const message::FreePort& /*message*/) { return host_.free_port(); }
  Time handle(const message::SkippedTime& /*message*/) { return host_.now(); }
  void handle(const message::Sleep& message) { host_.sleep_for(message.duration); }
  void handle(const message::Relaunch& message);
  std::string handle(const message::SpawnWorkers& message);
  int handle(const message::RunCommand& message) { return host_.run_command(message.arguments); }
  void handle(const message::CatchSignal& each) { host_.catch_signal(each.signal, each.caught); }
  int handle(const message::TakeSignal& /*message*/) { return host_.take_signal(); }
  std::pair<int, int> handle(const message::Join& message);
  int handle(const message::NewGroup& message);
  void handle(const message::Connected& message);
  void handle(const message::Wait& message);
  void handle(const message::Poll& message);
  void handle(const message::LostConnection& /*message*/) { scheduler_.sleep_for(Time(1)); }
  std::string handle(const message::AwaitTask& message) { return next_task(process_, message); }
  // These answer for themselves.
  void handle(const message::ReachCall& message, int64_t id);
  void handle(const message::Post& message, int64_t id);

  Supervisor& supervisor_;
  SimulatedProcess& process_;
  Scheduler& scheduler_ = process_.world().scheduler;
  Host& host_ = current_host();
  Fork fork_;
  bool parked_ = false;  ///< Nothing more is expected of the process.
  bool lost_partner_ = false;
  std::optional<std::chrono::steady_clock::time_point> listening_until_;
  std::optional<std::string> result_;
  int store_port_ = 0;
  std::map<int, std::shared_ptr<Group>> groups_;
};

}  // namespace lockstep::test::internal
