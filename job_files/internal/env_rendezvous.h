// What a program needs that calls init_process_group with env://, and picks its GPU by local rank.
// A program may well do otherwise, so all of these are warnings.
#pragma once

#include "lockstep/job_files/internal/tracer.h"
#include "lockstep/job_files/job_file.h"

namespace lockstep::test::launchers {

/// Where a variable or option was given, or else the program's line.
int line_of(const JobFile& job, const std::string& name);

/// For a job that has its processes, and no launcher that sets the variables for them.
void check_env_rendezvous(const Start& start, const JobFile& job, Remarks& remarks);

}  // namespace lockstep::test::launchers
