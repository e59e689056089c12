#include "lockstep/tools/explore_command.h"

#include <unistd.h>

#include <chrono>
#include <iostream>

#include <fmt/format.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/scenarios/explore.h"
#include "lockstep/tools/run_command.h"
#include "lockstep/tools/terminal.h"

namespace lockstep::tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// On standard error: one line that a terminal redraws, or else a new one now and then.
class ProgressLine {
 public:
  void show(const std::string& text) {
    if (Clock::now() - shown_ < (terminal_ ? 100ms : 2000ms)) return;
    shown_ = Clock::now();
    std::cerr << (terminal_ ? kClear + text : text + "\n");
  }

  void finish(int64_t seeds) const {
    const double seconds = std::chrono::duration<double>(Clock::now() - started_).count();
    std::cerr << fmt::format("{}{} in {:.1f} s\n", terminal_ ? kClear : "",
                             internal::counted(seeds, "seed"), seconds);
  }

 private:
  static constexpr const char* kClear = "\r\033[K";

  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

}  // namespace

int explore_command(const ExploreArguments& arguments) {
  const test::Scenario scenario = test::read_scenario(arguments.file);
  ProgressLine progress;
  const test::Exploration result = test::explore(
      scenario, {.seeds = arguments.seeds,
                 .first_seed = arguments.first_seed,
                 .workers = arguments.workers,
                 .folder = arguments.folder,
                 .on_progress = [&](const std::string& line) { progress.show(line); }});
  progress.finish(result.seeds);
  if (arguments.json) {
    std::cout << test::to_json(result);
  } else {
    std::cout << label(result.passed() ? Verdict::kPass : Verdict::kFail) << result;
  }
  return result.passed() ? kAsExpected : kNotAsExpected;
}

}  // namespace lockstep::tools
