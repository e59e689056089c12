// A scenario file cannot be read, or breaks the format.
#pragma once

#include <string>

#include "lockstep/framework/errors.h"

namespace lockstep::test {

/// Reads "file:line: problem". A line of 0 stands for the whole file.
class ScenarioError : public Error {
 public:
  ScenarioError(const std::string& file, int line, const std::string& problem)
      : Error(file + (line > 0 ? ":" + std::to_string(line) : "") + ": " + problem),
        problem_size_(problem.size()) {}

  std::string problem() const {
    const std::string whole = what();
    return whole.substr(whole.size() - std::min(problem_size_, whole.size()));
  }

 private:
  size_t problem_size_;
};

}  // namespace lockstep::test
