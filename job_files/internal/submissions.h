// Scripts that are no job themselves, but submit one: through sbatch, qsub or bsub, or through an
// srun that asks for its own nodes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/job_files/internal/shell/surroundings.h"

namespace lockstep::test::launchers {

struct Submission {
  Files::File script;
  std::vector<std::string> arguments;  ///< $0, $1 and on.
  Variables env;
  Options sbatch;           ///< The options on sbatch's command line.
  std::string scheduler;    ///< "qsub" or "bsub", if it is submitted so.
  Words scheduler_options;  ///< Those on their command lines.
};

/// Follows `outer` as if it ran on a login node. Of several jobs, gives the first that asks for
/// GPUs.
std::optional<Submission> find_submission(const Submission& outer, Surroundings& world);

}  // namespace lockstep::test::launchers
