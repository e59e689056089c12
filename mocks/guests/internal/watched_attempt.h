// One attempt of a command's job: takes in guests as they speak, and decides when they have
// stopped.
//
// It goes by what they wait for, and not by the clock. So a rank that computes or sleeps for hours
// is never taken for a hang. The clock only bounds how long a failure waits for the other ranks.
#pragma once

#include "lockstep/mocks/guests/internal/guest_stand_in.h"
#include "lockstep/mocks/guests/internal/guests.h"
#include "lockstep/mocks/sim/internal/outside.h"

namespace lockstep::test::guests {

class WatchedAttempt final : public internal::Outside {
 public:
  /// With `after_failure`, it also ends if the command neither starts again nor ends.
  WatchedAttempt(Guests& guests, Faults& faults, bool after_failure)
      : guests_(guests), faults_(faults), after_failure_(after_failure) {}

  /// What each simulated process runs.
  void stand_in();
  void wait(internal::World& world) override;
  void conclude(internal::World& world) override;

  // These are known once it has concluded.

  std::optional<lockstep::internal::Ending> command_ending;
  bool had_members = false;
  bool has_hung = false;      ///< No process has failed, so nothing else will end the command.
  bool has_idled = false;     ///< See `after_failure`.
  bool is_excusable = false;  ///< What failed was no rank, and none is stuck.
  bool lacks_a_rank = false;  ///< Some wait in a rendezvous, and no failure says why.
  /// The guests that were in a group, and those with a question open.
  std::vector<Connection*> members;
  std::vector<Connection*> waiting;
  std::vector<Connection*> failed;
  std::vector<Connection*> reporting;

 private:
  struct Census {
    bool running = false;  ///< A member that has not left its groups.
    bool leaving = false;
    bool waiting = false;
    bool in_rendezvous = false;
    bool suspected = false;
    bool reporting = false;
    std::chrono::milliseconds longest_timeout{};  ///< Of those in a rendezvous.
  };

  Census take_census() const;
  bool has_stopped(internal::World& world);
  /// Whether some process of the command that is in no group might still join one.
  bool more_may_come() const;
  bool has_long_been_idle();
  void choose_ranks();
  void choose_culprit(internal::World& world) const;
  void share_out_gpus() const;

  Guests& guests_;
  Faults& faults_;
  const bool after_failure_;
  std::deque<GuestStandIn> stand_ins_;  ///< In the order of the world's processes.
  Clock::time_point last_heard_ = Clock::now();
  Clock::time_point last_busy_ = Clock::now();
  Clock::time_point last_hope_ = Clock::now();  ///< Of a rank that has yet to join.
  Clock::time_point next_look_;
  std::optional<Clock::time_point> troubled_since_;
  std::exception_ptr error_;
};

}  // namespace lockstep::test::guests
