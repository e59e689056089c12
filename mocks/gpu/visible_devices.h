// Another path to the header below.
#pragma once

#include "lockstep/job_files/visible_devices.h"  // IWYU pragma: export
