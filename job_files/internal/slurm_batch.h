// The process in which a batch script runs, with the variables that sbatch gives it.
#pragma once

#include "lockstep/job_files/internal/slurm_job.h"
#include "lockstep/job_files/internal/slurm_options.h"

namespace lockstep::test::launchers {

/// For a job whose nodes are allocated. `r` is its request.
ProcessSpec batch_process(const SlurmJob& job, const Resources& r, const Cluster& cluster);

}  // namespace lockstep::test::launchers
