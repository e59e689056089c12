// Reads and runs scenario files. docs/scenarios.md has the format.
//
//   const ScenarioResult result = run_scenario(read_scenario("uneven_batches.yaml"));
//   EXPECT_TRUE(result.passed()) << result;
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "lockstep/job_files/launch.h"
#include "lockstep/mocks/process/mode.h"
#include "lockstep/mocks/report/report.h"
#include "lockstep/scenarios/scenario_error.h"

namespace lockstep::test {

namespace internal {
struct Document;
}

/// A file that has been checked. Cheap to copy.
struct Scenario {
  std::string name;
  std::string file;
  std::shared_ptr<const internal::Document> document;
};

enum class Use {
  kRun,
  kEstimate,  ///< The model and the data may have any size, and `model.weights` is not read.
};

/// These throw ScenarioError, with file, line and cause.
Scenario read_scenario(const std::filesystem::path& path, Use use = Use::kRun);
Scenario parse_scenario(const std::string& text, const std::string& file = "scenario.yaml",
                        Use use = Use::kRun);

/// `path` if it is a file. Otherwise the YAML and JSON files in and below it, sorted, without
/// Kubernetes manifests and hidden files. Throws ScenarioError if there are none.
std::vector<std::filesystem::path> find_scenarios(const std::filesystem::path& path);

struct ScenarioOptions {
  RunMode mode = default_mode();
  std::optional<uint64_t> seed;  ///< By default the file's.
  bool timeline = false;         ///< For a page or a trace.
  /// Gathers even a large transformer at the end, so that the report has its weights.
  bool weights = false;
};

struct ScenarioResult {
  std::string name;
  std::string file;
  Report report;
  std::vector<std::string> unmet;  ///< What `expect` asked for and did not get.
  RunMode mode = RunMode::kSim;
  /// Why it was not run in this mode. Its report is then empty.
  std::optional<std::string> skipped;

  bool passed() const { return unmet.empty(); }
};

ScenarioResult run_scenario(const Scenario& scenario, const ScenarioOptions& options = {});

/// The processes that its launcher starts. Throws MisconfigurationError if that refuses.
Launch launch_of(const Scenario& scenario);

/// For a person: the table of ranks, the verdict, and what was not as expected.
std::ostream& operator<<(std::ostream& out, const ScenarioResult& result);

/// The report: a JSON array with an object for each result.
std::string to_json(const std::vector<ScenarioResult>& results, bool with_weights = false);

/// The JSON Schema of scenario files.
std::string scenario_json_schema();

}  // namespace lockstep::test
