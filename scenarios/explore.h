// Searches a scenario's schedules and faults for a run that ends otherwise than an uninterrupted
// one, and shrinks what it finds.
//
//   const Exploration search = explore(parse_scenario("{model: {registered: mine}, ...}"));
//   EXPECT_TRUE(search.passed()) << search;
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <string>

#include "lockstep/scenarios/scenario.h"
#include "lockstep/testing/seed.h"

namespace lockstep::test {

struct ExploreOptions {
  int64_t seeds = 200;
  uint64_t first_seed = default_seed();
  int workers = 0;  ///< Forked processes. 0 means one for each core.
  /// Where a shrunk scenario is written, under a name that no file has. By default Bazel's folder
  /// for a test's outputs, or else the working directory.
  std::filesystem::path folder;
  /// Called with a line such as "120 of 200 seeds" after each run.
  std::function<void(const std::string&)> on_progress;
};

/// The smallest scenario found that fails as the first failing seed did.
struct Counterexample {
  uint64_t seed = 0;                      ///< That found it.
  Outcome outcome = Outcome::kCompleted;  ///< kCompleted if only the weights are wrong.
  std::string message;
  int ranks = 0;
  int64_t steps = 0;
  int events = 0;
  std::string scenario;  ///< As YAML. Its `expect` holds once the bug is fixed.
  std::filesystem::path file;
};

struct Exploration {
  std::string name;
  std::string file;
  std::string requirement;  ///< What each seed had to do, in words.
  int64_t seeds = 0;        ///< Up to and including one that failed.
  int64_t restarts = 0;     ///< That those seeds went through.
  std::optional<Counterexample> failure;

  bool passed() const { return !failure; }
};

/// Each seed adds up to three kills, signals and stalls, and the restarts that they need. The
/// result does not depend on the number of workers. The job runs only in forked processes, so a
/// module reports trouble by throwing, and not by a test's assertion.
///
/// Throws ScenarioError or MisconfigurationError for bad input, and IoError.
Exploration explore(const Scenario& scenario, const ExploreOptions& options = {});

/// For a person: the verdict, the shrunk scenario and the command that replays it.
std::ostream& operator<<(std::ostream& out, const Exploration& exploration);

/// An array with one object, like the report of a run.
std::string to_json(const Exploration& exploration);

}  // namespace lockstep::test
