// Finds the program's own code on the stack of a plain c10d call, which states no call site.
#pragma once

#include <string>

#include "lockstep/mocks/gpu/internal/races.h"

namespace lockstep::test::internal {

/// "train.cc:41". Where the program has no line information, the function and how to get its line.
/// Empty if the stack cannot be read. Any thread may call it, and each place is looked up once.
std::string describe_caller();

/// The same for a stack that was taken earlier. Empty also if it shows none of the program's code.
std::string describe_stack(const gpu_internal::Stack& stack);

}  // namespace lockstep::test::internal
