// Stands for a guest in one attempt's simulation, and does there whatever that asks for.
#pragma once

#include "lockstep/mocks/guests/internal/connection.h"
#include "lockstep/mocks/guests/internal/stores.h"
#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::guests {

class GuestStandIn {
 public:
  enum class State {
    kListening,   ///< The process runs.
    kCollecting,  ///< It waits for a call, and another of its threads may end that.
    kWaiting,     ///< In a rendezvous or a stall.
    kFailed,      ///< It waits to be let go.
    kReporting,   ///< It waits for the report.
    kDone,
  };

  GuestStandIn(internal::SimulatedProcess& process, Connection& connection, Stores& stores,
               Faults& faults);

  /// On the thread of its process. Handles messages until the guest has ended.
  void serve();
  /// The guest has spoken while its stand-in was blocked.
  void wake();
  /// The guest's connection has closed, or it has named the signal of which it dies.
  void note_death(int signal = 0);
  /// A guest that has failed outside any group goes its way, and is not blamed.
  void excuse();

  internal::SimulatedProcess& process;
  Connection* connection;  ///< Null once the process is gone.
  State state = State::kListening;
  bool is_member = false;  ///< Of a group, or it has tried to be.
  bool has_left = false;   ///< It has destroyed its groups.
  bool has_launched = false;
  std::chrono::milliseconds timeout{};  ///< Of its last rendezvous.
  /// The failure of a process that is no member, which may be no rank at all.
  std::optional<internal::Failure> suspicion;

 private:
  template <typename Message>
  void dispatch(const Message& message);
  void block(State reason);

  void handle(const message::Publish& /*message*/) {}
  void handle(const message::Finish& message);
  void handle(const message::Fail& message);
  void handle(const message::Watch& message) {
    connection->watching = message.watching;
    has_launched = true;
  }
  int handle(const message::OpenStore& message);
  int handle(const message::Join& message);
  void handle(const message::NewGroup& message);
  void handle(const message::Leave& /*message*/) { has_left = true; }
  void handle(const message::Post& message);
  message::News handle(const message::Collect& message);
  void handle(const internal::Observation& observation) { process.observe(observation); }
  void handle(const message::ExcuseDivergence& message);
  std::vector<Fault> handle(const message::TakeFaults& message);
  std::pair<std::string, std::string> handle(const message::TakeReport& message);

  internal::Group& group_of(int key) const;
  /// For a use of a group from an earlier attempt.
  [[noreturn]] void throw_verdict() const;
  void note_connections();

  internal::World& world_ = process.world();
  Stores& stores_;
  Faults& faults_;
  std::map<int, std::shared_ptr<internal::Group>> groups_;  ///< By key.
  std::vector<std::shared_ptr<internal::Pending>> connecting_;
  message::News news_;
};

}  // namespace lockstep::test::guests
