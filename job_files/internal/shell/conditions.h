// The shell's tests: test, [ ] and [[ ]].
#pragma once

#include <optional>
#include <span>
#include <string>

namespace lockstep::test::launchers {

/// Nothing if it cannot be known, as for any test of a file. With `patterns`, as in [[ ]], the
/// right side of == is a pattern.
std::optional<bool> evaluate_condition(std::span<const std::string> words, bool patterns);

/// Whether just one of the two is a node's name. Those are made up, so a script that tells sites
/// apart by their host names may go either way.
bool depends_on_host_name(const std::string& one, const std::string& other);

}  // namespace lockstep::test::launchers
