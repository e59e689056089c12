// The processes of one command: those that the supervisor started, and those that have connected.
#pragma once

#include <deque>
#include <list>

#include "lockstep/job_files/launch.h"
#include "lockstep/mocks/guests/internal/connection.h"
#include "lockstep/mocks/guests/internal/ledger.h"
#include "lockstep/mocks/guests/internal/run_command.h"
#include "lockstep/mocks/guests/internal/stores.h"

namespace lockstep::test::guests {

/// None of them outlives it.
class Guests {
 public:
  /// Starts the command. Throws IoError.
  Guests(const Cluster& cluster, const Launch& launch, const CommandOptions& options);
  Guests(const Guests&) = delete;
  Guests& operator=(const Guests&) = delete;
  ~Guests();

  /// Waits a moment for the guests. Tells the stand-ins of those that have spoken or died, and
  /// calls `adopt` for one that has no stand-in. Returns whether any had.
  bool listen(std::chrono::milliseconds longest, const std::function<void(Connection&)>& adopt);

  /// Nothing while the command runs. Otherwise how the first of its processes failed, if one did.
  std::optional<lockstep::internal::Ending> ending();

  std::list<Connection> connections;
  Stores stores;

 private:
  void admit(Door::Arrival arrival);
  void forget_the_gone();

  const Cluster& cluster_;
  const CommandOptions& options_;
  Door door_;
  Ledger ledger_;
  std::deque<lockstep::internal::ChildProcess> started_;
};

}  // namespace lockstep::test::guests
