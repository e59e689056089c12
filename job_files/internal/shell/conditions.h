// The shell's tests: test, [ ] and [[ ]].
#pragma once

#include <optional>
#include <span>
#include <string>

namespace lockstep::test::launchers {

/// Nothing if it cannot be known, as for any test of a file. With `patterns`, as in [[ ]], the
/// right side of == is a pattern.
std::optional<bool> evaluate_condition(std::span<const std::string> words, bool patterns);

}  // namespace lockstep::test::launchers
