// What Host::start_background starts in the simulator: a further task of a process, which takes
// turns with all others at each use of a file, and dies with its process.
#pragma once

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/sim/internal/scheduler.h"

namespace lockstep::test::internal {

class SimulatedProcess;

class BackgroundTask final : public Task {
 public:
  /// Returns the function that waits for it.
  static std::function<void()> start(SimulatedProcess& process, Host& host,
                                     std::function<void()> work);

  BackgroundTask(SimulatedProcess& process, Host& host, std::function<void()> work)
      : process_(process), host_(host), work_(std::move(work)) {}

  SimulatedProcess& process() const { return process_; }

 private:
  void run() override;
  void on_enter() override;
  void on_leave() override;
  void on_terminate() override;
  void wait();

  SimulatedProcess& process_;
  Host& host_;
  std::function<void()> work_;
  bool done_ = false;
  bool awaited_ = false;
};

}  // namespace lockstep::test::internal
