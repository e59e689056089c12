// One reading of a manifest, from its pods to its training's processes.
#pragma once

#include <string>

#include "lockstep/job_files/internal/shell/surroundings.h"
#include "lockstep/job_files/job_file.h"

namespace lockstep::test::launchers {

JobFile read_pod_job(const std::string& text, const JobFileOptions& settings, Surroundings& world);

}  // namespace lockstep::test::launchers
