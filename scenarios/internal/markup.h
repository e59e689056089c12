// Keeps a user's text from being read as HTML or XML.
#pragma once

#include <string>

namespace lockstep::test::internal {

/// Safe in an element and in a quoted attribute. What XML cannot hold at all becomes U+FFFD.
std::string escaped(const std::string& text);

}  // namespace lockstep::test::internal
