// `lockstep explore`.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::tools {

struct ExploreArguments {
  std::string file;
  int64_t seeds = 200;
  uint64_t first_seed = 0;
  int workers = 0;
  std::string folder;
  bool json = false;
};

/// Returns the exit status.
int explore_command(const ExploreArguments& arguments);

}  // namespace lockstep::tools
