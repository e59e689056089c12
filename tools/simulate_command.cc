#include "lockstep/tools/simulate_command.h"

#include <iostream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"
#include "lockstep/framework/host/internal/child_process.h"
#include "lockstep/scenarios/internal/simulate.h"
#include "lockstep/scenarios/pictures.h"
#include "lockstep/tools/local_launch.h"
#include "lockstep/tools/run_command.h"

namespace lockstep::tools {
namespace {

namespace fs = std::filesystem;

/// They are beside the command where it is built and in the Python package, and otherwise
/// installed.
fs::path find_library(const char* name) {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  for (const fs::path& each : {folder / name, folder.parent_path() / "lib/lockstep" / name}) {
    if (fs::exists(each)) return each;
  }
  throw IoError(fmt::format("simulate needs {}, which is not beside the command in {}.", name,
                            folder.string()));
}

Variables library_variables(const fs::path& scratch) {
  // LD_PRELOAD cannot name a path with a space or a colon, as that of an installation may be.
  const fs::path preload = scratch / "liblockstep_preload.so";
  fs::create_symlink(find_library("liblockstep_preload.so"), preload);
  const auto others = internal::current_variable("LD_PRELOAD");
  return {{"LOCKSTEP_LIBRARY", find_library("liblockstep_guest.so")},
          {"LD_PRELOAD", (others ? *others + ":" : "") + preload.string()}};
}

// In `simulate --html job.yaml` the page's name has been forgotten.
void check_output(const fs::path& output, const SimulateArguments& arguments) {
  const auto is_output = [&](const std::string& input) {
    std::error_code absent;
    return fs::equivalent(input, output, absent);
  };
  const fs::path extension = output.extension();
  if (extension == ".yaml" || extension == ".yml" || extension == ".py" ||
      is_output(arguments.file)) {
    throw Error(
        fmt::format("{} is the name of a scenario or a program. Give --report and --html a file of "
                    "their own to write.",
                    output.string()));
  }
  if (output.has_parent_path()) DiskFileSystem().create_directories(output.parent_path());
}

}  // namespace

void keep_temporary_paths_short() {
  constexpr size_t kLongest = 48;
  if (internal::current_variable("TMPDIR").value_or("").size() > kLongest)
    ::setenv("TMPDIR", "/tmp", /*overwrite=*/1);
}

int simulate_command(const SimulateArguments& arguments) {
  const bool has_file = !arguments.file.empty();
  test::Scenario scenario =
      has_file ? test::read_scenario(arguments.file) : test::parse_scenario("{}", "");
  if (!has_file) scenario.name = fmt::format("{}", fmt::join(arguments.command, " "));
  for (const std::string& output : {arguments.report, arguments.html})
    check_output(output, arguments);
  drop_launchers_variables();
  const auto [result, status] = test::internal::simulate_command(
      scenario, {.command = arguments.command,
                 .nodes = arguments.nodes,
                 .gpus_per_node = arguments.gpus || has_file ? arguments.gpus : 1,
                 .gpu_memory = arguments.gpu_memory,
                 .seed = arguments.seed,
                 .checks = !arguments.no_checks,
                 .timeline = !arguments.html.empty(),
                 .keep_going = arguments.keep_going,
                 .env = library_variables(fs::temp_directory_path())});

  const std::vector<test::Attempt>& attempts = result.report.attempts;
  for (const test::Attempt& attempt : attempts) {
    // No rank is told that it has diverged, so a test runner would never learn of it.
    if (arguments.keep_going && attempt.outcome == test::Outcome::kDiverged)
      std::cerr << attempt.message << '\n';
    if (!arguments.keep_going && &attempt != &attempts.back())
      std::cerr << "An earlier attempt ended with "
                << attempt.message.substr(0, attempt.message.find('\n')) << '\n';
  }
  if (arguments.keep_going) {
    for (const test::Finding& finding : result.report.findings) {
      if (finding.code != "nothing_simulated") std::cerr << finding << '\n';
    }
  } else {
    std::cerr << result.report;
    for (const std::string& unmet : result.unmet) {
      if (has_file) std::cerr << "not as expected: " << unmet << '\n';
    }
  }
  if (!arguments.report.empty()) DiskFileSystem().write(arguments.report, test::to_json({result}));
  if (!arguments.html.empty()) DiskFileSystem().write(arguments.html, test::to_html({result}));
  return arguments.keep_going ? status : result.passed() ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools
