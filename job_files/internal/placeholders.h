// Tells a template that is not yet filled in from a job file that is wrong.
#pragma once

#include <string>
#include <string_view>

namespace lockstep::test::launchers {

/// A sentence about the placeholder on a line that was refused, such as {{ nodes }} or <ACCOUNT>,
/// or in a manifest $NODES. Empty if there is none. Lines count from 1.
std::string placeholder_doubt(std::string_view text, int line, bool is_manifest);

}  // namespace lockstep::test::launchers
