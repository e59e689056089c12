// `lockstep simulate`: an unmodified program on a virtual GPU cluster.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::tools {

struct SimulateArguments {
  std::string file;  ///< A scenario, or empty.
  std::vector<std::string> command;
  std::optional<int> nodes;
  std::optional<int> gpus;
  std::optional<std::string> gpu_memory;
  std::optional<uint64_t> seed;
  std::string report;
  std::string html;
  bool no_checks = false;
  bool keep_going = false;
};

/// The program gets a temporary folder inside this process's. Python's multiprocessing puts sockets
/// there, whose paths must be short, and a data loader hangs if they are not.
void keep_temporary_paths_short();

/// Returns the exit status. The verdict goes to standard error.
int simulate_command(const SimulateArguments& arguments);

}  // namespace lockstep::tools
