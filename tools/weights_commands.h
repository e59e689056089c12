// `lockstep export` and `lockstep inspect`. Each prints to `out` and returns the exit status.
#pragma once

#include <ostream>
#include <string>

namespace lockstep::tools {

struct ExportArguments {
  std::string checkpoint;
  std::string folder;
  std::string dtype;  ///< As PyTorch names it, or empty.
  std::string prefix;
  std::string config;
  std::string max_shard_size = "5GB";
};

/// Throws Error if the checkpoint cannot be read or the folder written.
int export_command(const ExportArguments& arguments, std::ostream& out);

struct InspectArguments {
  std::string path;
  bool tensors = false;
  bool json = false;
};

/// Throws IoError if there is nothing to read.
int inspect_command(const InspectArguments& arguments, std::ostream& out);

}  // namespace lockstep::tools
