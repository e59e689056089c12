// The tasks that srun starts within a job.
#pragma once

#include <vector>

#include "lockstep/job_files/internal/options.h"
#include "lockstep/job_files/internal/slurm_job.h"
#include "lockstep/job_files/launch.h"

namespace lockstep::test::launchers {

struct Srun {
  Options options;  ///< Those on its command line.
  Variables env;    ///< Which supplies the other options, and which the tasks inherit.
  int step_id = 0;
  int line = 0;
};

/// In task order.
std::vector<ProcessSpec> start_step(const SlurmJob& job, const Cluster& cluster, const Srun& srun);

}  // namespace lockstep::test::launchers
