// The copies of a program that are the other ranks of its node. They all end together.
#pragma once

#include "lockstep/framework/host/variables.h"

namespace lockstep::internal {

/// Starts this program again. From then on this process waits for the copy as it exits, and if the
/// copy fails, names it, ends the other copies and exits with status 1.
void start_copy(int rank, const Variables& variables);

/// If this process came from start_copy, makes it exit when the process that started it is gone.
void end_with_parent();

}  // namespace lockstep::internal
