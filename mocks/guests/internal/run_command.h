// Runs an unmodified command on a virtual cluster, for `lockstep simulate`.
//
// The command starts its ranks as it likes. Each process that uses a GPU or a process group
// connects to this one, where a simulation follows its calls, does their arithmetic and gives the
// verdict.
#pragma once

#include <filesystem>
#include <functional>

#include "lockstep/job_files/launch.h"
#include "lockstep/mocks/guests/internal/faults.h"
#include "lockstep/mocks/report/report.h"

namespace lockstep::test::guests {

struct CommandOptions {
  std::vector<std::string> command;
  std::filesystem::path scratch;  ///< A folder that outlives the call.
  Faults* faults = nullptr;       ///< Required.
  uint64_t seed = 0;
  bool checks = true;
  bool timeline = false;
  /// For a test runner: the ranks of a job that hangs get its verdict as an exception, and the
  /// command goes on.
  bool keep_going = false;
  /// What a guest gets that asks for the report: JSON, and text.
  std::function<std::pair<std::string, std::string>(const Report&)> describe;
};

struct CommandResult {
  Report report;
  int status = 0;  ///< The command's, as a shell gives it.
};

/// Starts the command once for each process of `launch`. Every descendant of this process is killed
/// before it returns, so call it in a process of its own. Throws IoError.
CommandResult run_command(const Cluster& cluster, const Launch& launch,
                          const CommandOptions& options);

}  // namespace lockstep::test::guests
