// `lockstep estimate`.
#pragma once

#include <optional>
#include <ostream>
#include <string>

namespace lockstep::tools {

struct EstimateArguments {
  std::string file;  ///< A scenario, a Hugging Face config.json, or the folder of one.
  // Each takes the place of what the file says.
  std::optional<int> gpus;
  std::optional<int> gpus_per_node;
  std::optional<std::string> gpu;
  std::optional<std::string> network;
  std::optional<int64_t> sequence;
  std::optional<int64_t> batch_size;
  std::optional<std::string> recompute;
  bool fused = false;

  bool search = false;
  bool in_full = false;
  bool json = false;
  // Files to write, where not empty.
  std::string html;
  std::string trace;
};

/// Returns the exit status.
int estimate_command(const EstimateArguments& arguments, std::ostream& out);

}  // namespace lockstep::tools
