// Which workers DeepSpeed's launcher starts, on its own node or on those of a host file.
#pragma once

#include <vector>

#include "lockstep/job_files/internal/allocation.h"
#include "lockstep/job_files/internal/shell/surroundings.h"
#include "lockstep/job_files/internal/torchrun.h"

namespace lockstep::test::launchers {

const OptionTable& deepspeed_table();

/// Takes an agent with deepspeed's options, and gives one for each node on which it starts workers.
std::vector<Agent> deepspeed_as_torchrun(const Agent& runner, const Allocation& allocation,
                                         Surroundings& world);

}  // namespace lockstep::test::launchers
