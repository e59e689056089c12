// A result as an object of the JSON report, and the comparison of that with `expect`.
#pragma once

#include "lockstep/scenarios/internal/schema.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::test::internal {

inline constexpr int kReportVersion = 1;

Json report_json(const ScenarioResult& result, bool with_weights);

/// A sentence for each expectation that `report` does not meet.
std::vector<std::string> find_unmet(const Json& expect, const Json& report);

/// A fault that never struck has proven nothing, unless that is what the file expects.
void fail_for_missed(const std::vector<Finding>& missed, const Json& expect,
                     ScenarioResult& result);

/// With bytes that are not UTF-8 replaced.
std::string to_text(const Json& json, int indent = -1);

}  // namespace lockstep::test::internal
