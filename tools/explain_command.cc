#include "lockstep/tools/explain_command.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/file_system.h"
#include "lockstep/mocks/flight_recorder/internal/dump_files.h"
#include "lockstep/mocks/flight_recorder/internal/explain.h"
#include "lockstep/scenarios/pictures.h"
#include "lockstep/tools/run_command.h"

namespace lockstep::tools {

int explain_command(const ExplainArguments& arguments, std::ostream& out) {
  namespace recorder = test::internal::recorder;
  const std::filesystem::path page = arguments.html;
  // In `explain --html trace_0 trace_1` the page's name has been forgotten.
  if (!page.empty() && recorder::may_be_dump(page)) {
    throw Error(
        fmt::format("{} is a dump. Give --html a file of its own to write.", arguments.html));
  }
  const auto dumps = recorder::read_dumps({arguments.paths.begin(), arguments.paths.end()});
  const std::string& first = arguments.paths.front();
  const size_t others = arguments.paths.size() - 1;
  std::vector<test::ScenarioResult> results(1);
  test::ScenarioResult& result = results.front();
  result = {.name = others == 0 ? first : fmt::format("{} and {} more", first, others),
            .file = first,
            .report = recorder::explain(dumps, !page.empty())};
  const test::Report& report = result.report;
  result.mode = report.backend == "gloo" ? test::RunMode::kProcess : test::RunMode::kGpu;
  if (report.outcome != test::Outcome::kCompleted) {
    result.unmet = {fmt::format("outcome: expected completed, got {}", to_string(report.outcome))};
  }

  if (arguments.json) {
    out << test::to_json(results);
  } else {
    for (const test::Finding& finding : report.findings) out << finding << '\n';
    out << report.message << '\n';
  }
  const int status = result.passed() ? kAsExpected : kNotAsExpected;
  if (!page.empty()) {
    result.unmet.clear();  // Nobody expected anything of this job, and the page would say so.
    DiskFileSystem disk;
    if (page.has_parent_path()) disk.create_directories(page.parent_path());
    disk.write(page, test::to_html(results));
  }
  return status;
}

}  // namespace lockstep::tools
