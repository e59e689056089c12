// `lockstep check`: simulates the launch that an sbatch script or a PyTorchJob manifest describes.
#pragma once

#include <optional>
#include <ostream>
#include <string>

namespace lockstep::tools {

struct CheckArguments {
  std::string file;
  /// The program's options of these names. By default it wants every GPU that is allocated.
  std::optional<std::string> devices;
  std::optional<int> num_nodes;
  bool json = false;
};

/// Prints the report and returns the exit status. Throws IoError if the file cannot be read.
int check_command(const CheckArguments& arguments, std::ostream& out);

}  // namespace lockstep::tools
