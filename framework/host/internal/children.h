// Starts real processes, and makes the copies of a program end together.
#pragma once

#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"

namespace lockstep::internal {

/// Starts this program again. From then on this process waits for the copy as it exits, and if the
/// copy fails, names it, ends the other copies and exits with status 1.
void start_copy(int rank, const Variables& variables);

/// If this process is such a copy, makes it exit when the process that started it is gone.
void end_with_parent();

/// Returns the exit status, or 128 plus the signal that killed the command.
int run_command(const std::vector<std::string>& arguments);

}  // namespace lockstep::internal
