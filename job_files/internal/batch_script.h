// One reading of a batch script, from its directives to its training's processes.
#pragma once

#include <string>

#include "lockstep/job_files/internal/shell/surroundings.h"
#include "lockstep/job_files/job_file.h"

namespace lockstep::test::launchers {

JobFile read_batch_script(const std::string& text, const std::string& file_name,
                          const JobFileOptions& settings, Surroundings& world);

}  // namespace lockstep::test::launchers
