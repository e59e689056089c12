// What `accelerate launch` makes of its options and its configuration file.
#pragma once

#include "lockstep/job_files/internal/allocation.h"
#include "lockstep/job_files/internal/shell/surroundings.h"
#include "lockstep/job_files/internal/torchrun.h"

namespace lockstep::test::launchers {

const OptionTable& accelerate_table();

/// Takes an agent with accelerate's options, and gives the torchrun that it amounts to. Sets the
/// doubt of `world` where a file that was not read could change that.
Agent accelerate_as_torchrun(Agent agent, const Allocation& allocation, Surroundings& world);

}  // namespace lockstep::test::launchers
