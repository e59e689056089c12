// A warning about a job, whatever its outcome.
#pragma once

#include <string>
#include <vector>

namespace lockstep::test {

struct Finding {
  std::string code;
  std::vector<int> ranks;
  std::string message;
};

}  // namespace lockstep::test
