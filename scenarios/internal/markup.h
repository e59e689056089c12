// What Lockstep's pages share: their style, and keeping a user's text from being read as markup.
#pragma once

#include <string>

namespace lockstep::test::internal {

/// All that comes before the contents of a page, which may load nothing and run no script.
std::string page_start(const std::string& title);

/// Safe in an element and in a quoted attribute. What XML cannot hold at all becomes U+FFFD.
std::string escaped(const std::string& text);

}  // namespace lockstep::test::internal
