// Names what an editor does not show, for the end of a message about a line that was refused.
#pragma once

#include <string_view>

namespace lockstep::test::launchers {

/// Pasted from web pages. It looks like a blank, but separates no words.
inline constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

/// A sentence with a space in front, or nothing. Lines count from 1.
const char* invisible_cause(std::string_view text, int line, bool is_yaml);

}  // namespace lockstep::test::launchers
