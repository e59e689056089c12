// What qsub allocates, under PBS Professional or Torque.
#pragma once

#include <optional>

#include "lockstep/job_files/internal/allocation.h"

namespace lockstep::test::launchers {

/// `words` are qsub's options. Only -l, and the variables of -v, bear on the launch.
Allocation submit_to_pbs(const Words& words, std::optional<int> gpus_per_node);

}  // namespace lockstep::test::launchers
