// What the programs that tell of the cluster would print: hostname, scontrol, nvidia-smi and such.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "lockstep/job_files/internal/allocation.h"
#include "lockstep/job_files/internal/shell/scope.h"

namespace lockstep::test::launchers {

/// Nothing if `words` run another program. A node's name stands in for its address.
std::optional<std::string> query(std::span<const Word> words, const ProcessSpec& process,
                                 const Allocation& allocation, Budget& budget);

}  // namespace lockstep::test::launchers
