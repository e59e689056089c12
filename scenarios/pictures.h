// Results as files for other programs to show: a page, a trace and a test report.
//
//   const auto result = run_scenario(scenario, {.timeline = true});
//   std::ofstream("hang.html") << to_html({result});
//
// For a run from C++, set RunOptions::timeline and pass {{.name = "my job", .report = run}}.
#pragma once

#include <string>
#include <vector>

#include "lockstep/scenarios/scenario.h"

namespace lockstep::test {

/// One page that loads nothing and runs no script. Without a timeline it has only the verdicts.
std::string to_html(const std::vector<ScenarioResult>& results);

/// Chrome's trace event format, which Perfetto opens. Each rank is a process.
std::string to_trace(const std::vector<ScenarioResult>& results);

/// JUnit XML, with a test case for each result.
std::string to_junit(const std::vector<ScenarioResult>& results);

}  // namespace lockstep::test
