// Signals, as they reach simulated processes.
#pragma once

#include <string_view>

#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {

/// The process notes, ignores or dies of the signal. `occasion` ends the sentence that says so.
/// One that has ended is left alone.
void deliver_signal(SimulatedProcess& process, int signal, std::string_view occasion = {});

/// Sets the alarms for the launch's time limit, if it has one. `elapsed` of it has gone already.
void schedule_time_limit(World& world, Time elapsed);

}  // namespace lockstep::test::internal
