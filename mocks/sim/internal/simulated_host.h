// The Host of a simulated process.
#pragma once

#include <memory>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {

std::unique_ptr<Host> make_simulated_host(SimulatedProcess& process);

}  // namespace lockstep::test::internal
