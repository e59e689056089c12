// Starts real processes, and makes the copies of a program end together.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "lockstep/framework/host/variables.h"

namespace lockstep::internal {

/// Starts this program again. From then on this process waits for the copy as it exits, and if the
/// copy fails, names it, ends the other copies and exits with status 1.
void start_copy(int rank, const Variables& variables);

/// Starts it with no standard output, and with these descriptors. The caller must wait for it.
pid_t start_silent_copy(const Variables& variables, const std::vector<int>& inherited);

/// If this process came from start_copy, makes it exit when the process that started it is gone.
void end_with_parent();

/// Returns the exit status, or 128 plus the signal that killed the command.
int run_command(const std::vector<std::string>& arguments);

}  // namespace lockstep::internal
