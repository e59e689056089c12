#include <algorithm>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/scenarios/internal/figures.h"
#include "lockstep/scenarios/internal/markup.h"
#include "lockstep/scenarios/pictures.h"

namespace lockstep::test {
namespace {

using internal::escaped;

const char* tone(bool good) { return good ? "good" : "bad"; }

std::string badge(Outcome outcome) {
  return fmt::format(R"(<span class="badge {}">{}</span>)", tone(outcome == Outcome::kCompleted),
                     to_string(outcome));
}

std::string note(const char* tone, const std::string& text) {
  return fmt::format("<pre class=\"{}\">{}</pre>\n", tone, escaped(text));
}

std::string facts(const ScenarioResult& result) {
  const Report& report = result.report;
  std::string text = result.file.empty() ? "" : result.file + " · ";
  if (report.world_size > 0) text += internal::counted(report.world_size, "rank") + " · ";
  for (const std::string& fact : {report.strategy, report.backend, report.environment}) {
    if (!fact.empty()) text += fact + " · ";
  }
  return escaped(fmt::format("{}seed {}", text, report.seed));
}

std::string section(const ScenarioResult& result, size_t index) {
  constexpr size_t kMostAttempts = 8;
  if (result.skipped) {
    return fmt::format("<section id=\"s{}\"><h1>{}</h1>{}</section>\n", index, escaped(result.name),
                       note("warning", "skipped: " + *result.skipped));
  }
  const Report& report = result.report;
  const bool completed = report.outcome == Outcome::kCompleted;
  std::string html = fmt::format("<section id=\"s{}\"><h1>{} {}</h1><p class=\"facts\">{}</p>\n",
                                 index, badge(report.outcome), escaped(result.name), facts(result));
  html += note(tone(completed), report.message);
  for (const std::string& unmet : result.unmet) html += note("bad", "not as expected: " + unmet);
  for (const Finding& finding : report.findings) {
    html += note("warning", fmt::format("warning ({}): {}", finding.code, finding.message));
  }
  const size_t attempts = report.attempts.size();
  for (size_t i = 0; i < attempts; ++i) {
    const Attempt& attempt = report.attempts[i];
    const bool is_last = i + 1 == attempts;
    if (i + 1 >= kMostAttempts && !is_last) continue;
    if (attempts > 1) {
      html +=
          fmt::format("<h2>Attempt {} of {} {}</h2>\n", i + 1, attempts, badge(attempt.outcome));
    }
    if (!is_last) html += note("bad", attempt.message);
    html += internal::draw_timeline(attempt.timeline);
  }
  return html + "</section>\n";
}

std::string contents(const std::vector<ScenarioResult>& results) {
  std::string html =
      fmt::format("<nav><h1>{} of {} scenarios as expected</h1>\n",
                  std::ranges::count(results, true, &ScenarioResult::passed), results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const bool passed = results[i].passed();
    html += fmt::format(
        "<p><span class=\"badge {}\">{}</span> <a href=\"#s{}\">{}</a> <small>{}</small></p>\n",
        tone(passed),
        results[i].skipped ? "skip"
        : passed           ? "pass"
                           : "fail",
        i, escaped(results[i].name),
        results[i].skipped ? "" : to_string(results[i].report.outcome));
  }
  return html + "</nav>\n";
}

}  // namespace

std::string to_html(const std::vector<ScenarioResult>& results) {
  const bool one = results.size() == 1;
  std::string html = internal::page_start(one ? results.front().name : "Lockstep scenarios");
  if (!one) html += contents(results);
  for (size_t i = 0; i < results.size(); ++i) html += section(results[i], i);
  return html + "</body></html>\n";
}

}  // namespace lockstep::test
