// The shell's integer arithmetic, as in $(( )), let and expr.
#pragma once

#include <string>
#include <string_view>

#include "lockstep/job_files/internal/shell/scope.h"

namespace lockstep::test::launchers {

/// The value of an expression whose substitutions are done, or a mark if it cannot be known.
/// Assignments in it change `scope`.
std::string evaluate_arithmetic(std::string_view expression, Scope& scope);

}  // namespace lockstep::test::launchers
