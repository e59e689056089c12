// What sbatch's --time and --signal ask for.
#pragma once

#include <optional>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

/// How the batch script runs the program, which decides whether --signal reaches it.
struct ProgramPlace {
  bool in_step = false;
  bool replaces_shell = false;  ///< By exec.
};

/// Nothing for a job without a limit. Refuses what sbatch would.
std::optional<TimeLimit> read_time_limit(const Options& options, ProgramPlace place = {});

}  // namespace lockstep::test::launchers
