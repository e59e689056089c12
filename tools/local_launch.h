// `lockstep launch`: any program, as real processes of this machine, under a fake launcher.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "lockstep/job_files/launch.h"

namespace lockstep::tools {

/// Unsets the variables of any real launcher that this process runs under, which would mislead a
/// program that it starts.
void drop_launchers_variables();

/// Starts `program` once for each process of `launch`, with its variables, but with the main
/// address on loopback and a free port. Prints each line of output behind its rank, and then how
/// each rank ended. Soon after one fails, the others are ended. Returns whether all succeeded.
///
/// Throws IoError if the program cannot be started, and MisconfigurationError for too many.
bool launch_locally(const test::Launch& launch, const std::vector<std::string>& program,
                    std::ostream& out);

}  // namespace lockstep::tools
