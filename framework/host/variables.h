// A set of environment variables.
#pragma once

#include <map>
#include <string>

namespace lockstep {

using Variables = std::map<std::string, std::string>;

}  // namespace lockstep
