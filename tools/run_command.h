// `lockstep run`, `lockstep launch` and `lockstep schema`. Each returns the exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::tools {

inline constexpr int kAsExpected = 0;
inline constexpr int kNotAsExpected = 1;
inline constexpr int kBadUsage = 2;

struct RunArguments {
  std::vector<std::string> paths;
  std::optional<uint64_t> seed;
  std::optional<std::string> mode;
  bool json = false;
  bool weights = false;
  // Files to write, where not empty.
  std::string html;
  std::string trace;
  std::string junit;
};

int run_command(const RunArguments& arguments);
int launch_command(const std::string& file, const std::vector<std::string>& program);
int schema_command();

}  // namespace lockstep::tools
