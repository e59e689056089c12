// `lockstep explain`: says why a real job hung, from the Flight Recorder dumps that it left.
#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace lockstep::tools {

struct ExplainArguments {
  std::vector<std::string> paths;
  bool json = false;
  std::string html;  ///< A file to write, if not empty.
};

/// Prints the report and returns the exit status. Throws Error if the dumps cannot be read.
int explain_command(const ExplainArguments& arguments, std::ostream& out);

}  // namespace lockstep::tools
