// JSON is YAML, but for how it escapes characters such as emoji.
#pragma once

#include <string>

namespace lockstep::test::launchers {

/// In a JSON object, writes each pair of surrogates as YAML's one escape. Other text is unchanged.
std::string join_surrogates(std::string text);

}  // namespace lockstep::test::launchers
