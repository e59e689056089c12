// `lockstep run`, `lockstep launch` and `lockstep schema`. Each returns the exit status.
#pragma once

#include <cstdint>
#include <filesystem>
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

/// Throws Error if a file to write is one that is read, or is named like one.
void refuse_to_overwrite(const std::vector<std::string>& outputs,
                         const std::vector<std::string>& inputs);
/// Makes its folder too.
void write_output(const std::filesystem::path& file, const std::string& text);

int run_command(const RunArguments& arguments);
int launch_command(const std::string& file, const std::vector<std::string>& program);
int schema_command();

}  // namespace lockstep::tools
