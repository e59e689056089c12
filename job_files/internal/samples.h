// How the tests of job files make them, and what they ask of the result.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include <gmock/gmock.h>

#include "lockstep/job_files/job_file.h"

namespace lockstep::test {

/// Two nodes with two GPUs each. `body` starts on line 3.
inline std::string script(const std::string& body) {
  return "#!/bin/bash\n#SBATCH -N2 --gres=gpu:2\n" + body + "\n";
}

/// How many processes each node runs, as in "2+2". Or "broken: " or "unknown: ", and the message.
template <typename Read>
std::string outcome_of(Read read) {
  try {
    const JobFile job = read();
    if (!job.undecided.empty()) return "unknown: " + job.undecided;
    std::map<int, int> counts;
    for (const ProcessSpec& process : job.launch.processes) ++counts[process.node];
    std::string text;
    for (const auto& [node, count] : counts)
      text += (text.empty() ? "" : "+") + std::to_string(count);
    return text;
  } catch (const UndecidedJobError& error) {
    return std::string("unknown: ") + error.what();
  } catch (const JobFileError& error) {
    return std::string("broken: ") + error.what();
  }
}

inline std::string outcome(const std::string& text, const JobFileOptions& options = {}) {
  return outcome_of([&] { return parse_job_file(text, "j", options); });
}

/// For a job.sh in a folder with other files: path to text.
inline std::string outcome_among(std::map<std::string, std::string> files,
                                 const std::string& text) {
  const auto folder = std::filesystem::path(::testing::TempDir()) / "beside";
  files["job.sh"] = text;
  for (const auto& [path, contents] : files) {
    std::filesystem::create_directories((folder / path).parent_path());
    std::ofstream(folder / path) << contents;
  }
  std::string result = outcome_of([&] { return read_job_file(folder / "job.sh"); });
  std::filesystem::remove_all(folder);
  return result;
}

inline auto IsBroken(const std::string& text) {
  return ::testing::AllOf(::testing::StartsWith("broken: "), ::testing::HasSubstr(text));
}

inline auto IsUnknown(const std::string& text) {
  return ::testing::AllOf(::testing::StartsWith("unknown: "), ::testing::HasSubstr(text));
}

inline auto IsWarning(const std::string& code, const std::string& text) {
  return ::testing::AllOf(::testing::Field(&Warning::code, code),
                          ::testing::Field(&Warning::message, ::testing::HasSubstr(text)));
}

}  // namespace lockstep::test
