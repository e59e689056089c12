// Another path to the header below.
#pragma once

#include "lockstep/job_files/launch.h"  // IWYU pragma: export
