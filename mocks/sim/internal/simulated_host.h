// The Host of a simulated process.
#pragma once

#include <memory>

#include "lockstep/framework/host/host.h"
#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

std::unique_ptr<Host> make_simulated_host(Process& process);

/// Throws MisconfigurationError if the backend needs a GPU and the process sees none.
void check_gpus_for(const Process& process, const std::string& backend);

/// Checks the options, notes them if no Trainer has, and returns the timeout in force.
std::chrono::milliseconds prepare_to_join(Process& process, const ProcessGroupOptions& options);

}  // namespace lockstep::test::internal
