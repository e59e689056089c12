// `lockstep check`: simulates the launch that a batch script or a Kubernetes manifest describes.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace lockstep::tools {

/// The exit status where the job neither surely works nor is surely broken.
inline constexpr int kCannotTell = 3;

struct CheckArguments {
  std::string file;
  /// The options of these names of the program's Trainer.
  std::optional<std::string> devices;
  std::optional<int> num_nodes;
  bool json = false;
  std::string sbatch;
  std::optional<int> gpus_per_node;
  std::vector<std::string> variables;  ///< Each is NAME=VALUE.
  std::vector<std::string> arguments;  ///< The script's own.
  bool spawns = false;                 ///< The program starts a worker for each GPU that it sees.
};

/// Prints the report and returns the exit status. Throws IoError if the file cannot be read,
/// and MisconfigurationError for a malformed variable.
int check_command(const CheckArguments& arguments, std::ostream& out);

}  // namespace lockstep::tools
