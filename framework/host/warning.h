// Something that the user should know about a job that can still run.
#pragma once

#include <string>

namespace lockstep {

struct Warning {
  std::string code;  ///< Stable and snake_case, such as "default_strategy".
  std::string message;
};

}  // namespace lockstep
