// Picks the training among the programs that a job starts, and gives it its processes.
#pragma once

#include "lockstep/job_files/internal/tracer.h"
#include "lockstep/job_files/job_file.h"

namespace lockstep::test::launchers {

/// Fills in the program and the processes of `job`, which has its cluster. Gives the training.
const Start& launch_training(const Tracer& tracer, int restart_count, Surroundings& world,
                             JobFile& job);

void note_lines(const Options& options, JobFile& job);

}  // namespace lockstep::test::launchers
