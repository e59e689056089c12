#include <algorithm>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/scenarios/internal/markup.h"
#include "lockstep/scenarios/pictures.h"

namespace lockstep::test {
namespace {

using internal::escaped;

std::string test_case(const ScenarioResult& result) {
  std::ostringstream text;
  text << result;
  std::string xml = fmt::format("    <testcase name=\"{0}\" classname=\"{1}\" file=\"{1}\">\n",
                                escaped(result.name), escaped(result.file));
  if (result.skipped) {
    xml += fmt::format("      <skipped message=\"{}\"/>\n", escaped(*result.skipped));
  } else if (result.passed()) {
    xml += fmt::format("      <system-out>{}</system-out>\n", escaped(text.str()));
  } else {
    xml += fmt::format("      <failure type=\"{}\" message=\"{}\">{}</failure>\n",
                       to_string(result.report.outcome),
                       escaped(fmt::to_string(fmt::join(result.unmet, "; "))), escaped(text.str()));
  }
  return xml + "    </testcase>\n";
}

}  // namespace

std::string to_junit(const std::vector<ScenarioResult>& results) {
  const std::string counts =
      fmt::format(R"(name="lockstep" tests="{}" failures="{}" errors="0")", results.size(),
                  std::ranges::count(results, false, &ScenarioResult::passed));
  std::string xml = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n", counts);
  for (const ScenarioResult& result : results) xml += test_case(result);
  return xml + "  </testsuite>\n</testsuites>\n";
}

}  // namespace lockstep::test
