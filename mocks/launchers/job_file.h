// Another path to the header below.
#pragma once

#include "lockstep/job_files/job_file.h"  // IWYU pragma: export
