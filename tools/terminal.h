// What the lockstep command does for a person at a terminal.
#pragma once

#include <functional>
#include <string>

namespace lockstep::tools {

enum class Verdict { kPass, kFail, kSkip, kUnknown };

/// "PASS ", "FAIL ", "SKIP " or "UNKNOWN ". Coloured if standard output is a terminal and NO_COLOR
/// is not set.
std::string label(Verdict verdict);

/// Returns what `command` does. Throws IoError, with the cause, if some of what it wrote to
/// std::cout did not get there.
int with_checked_output(const std::function<int()>& command);

/// Returns what `command` does. After Ctrl-C, SIGTERM or a crash, its processes and temporary files
/// are gone before this process dies of the same signal. Call it before any thread has started.
int interruptibly(const std::function<int()>& command);

}  // namespace lockstep::tools
