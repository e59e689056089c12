// A simulation whose processes come from outside, at any time.
#pragma once

#include "lockstep/mocks/sim/internal/world.h"
#include "lockstep/mocks/sim/simulation.h"

namespace lockstep::test::internal {

class Outside {
 public:
  virtual ~Outside() = default;

  /// No process can run. It may start or wake some, and otherwise the clock moves on.
  virtual void wait(World& world) = 0;
  /// The processes have stopped, and the verdict is about to be read from their records.
  virtual void conclude(World& world) = 0;
};

/// `outside` may be null.
Report simulate_with(Outside* outside, const Cluster& cluster, const Launch& launch,
                     const std::function<void()>& program, const SimulationOptions& options);

}  // namespace lockstep::test::internal
