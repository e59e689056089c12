// An estimate as a page, and as a trace.

#include <sstream>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/scenarios/estimate.h"
#include "lockstep/scenarios/internal/estimate/drawing.h"
#include "lockstep/scenarios/internal/markup.h"
#include "lockstep/scenarios/internal/report_json.h"

namespace lockstep::test {
namespace {

using internal::escaped;
using internal::Json;
using internal::RankDrawing;
using internal::StepSpan;
using internal::StreamRow;

constexpr double kLabelWidth = 100;
constexpr double kStepWidth = 1000;
constexpr double kRowHeight = 16;
constexpr double kMemoryHeight = 44;

// Each has the page's colour with its number.
constexpr std::array<std::string_view, 6> kCategories{"forward",   "backward", "recompute",
                                                      "optimizer", "transfer", "collective"};

std::string draw_row(const StreamRow& row, double top, double seconds) {
  const double scale = kStepWidth / seconds;
  StreamRow coarse;
  for (const StepSpan& span : row.spans) coarse.add(span, 0.5 / scale);
  std::string svg = fmt::format(R"(<text y="{}">{}</text>)", top + 11, escaped(row.name));
  for (const StepSpan& span : coarse.spans) {
    svg += fmt::format(
        R"svg(<rect class="c{}" style="fill:var(--c)" x="{:.1f}" y="{}" width="{:.1f}" height="{}">)svg"
        "<title>{}, {:.3g} ms</title></rect>\n",
        std::ranges::find(kCategories, span.category) - kCategories.begin(),
        kLabelWidth + span.begin * scale, top, std::max((span.end - span.begin) * scale, 0.2),
        kRowHeight - 3, escaped(span.name), (span.end - span.begin) * 1e3);
  }
  return svg;
}

std::string draw_memory(const RankDrawing& lane, double top, const Estimate& estimate) {
  std::map<int, int64_t> highest;
  for (const auto& [moment, bytes] : lane.allocated_bytes) {
    int64_t& at = highest[static_cast<int>(moment / estimate.step_seconds * kStepWidth)];
    at = std::max(at, bytes);
  }
  std::string points;
  int64_t peak = 0;
  for (const auto& [x, bytes] : highest) {
    peak = std::max(peak, bytes);
    const double share =
        static_cast<double>(bytes) / static_cast<double>(estimate.peak_allocated_bytes);
    points += fmt::format("{},{:.1f} ", kLabelWidth + x, top + kMemoryHeight * (1 - share));
  }
  return fmt::format(R"(<text y="{}">up to {}</text><path class="axis" d="M{} {}v{}h{}"/>)"
                     R"(<polyline class="memory c7" points="{}"/>)",
                     top + 11, internal::format_bytes(peak), kLabelWidth, top, kMemoryHeight,
                     kStepWidth, points);
}

std::string draw_rank(const RankDrawing& lane, const Estimate& estimate) {
  std::string svg;
  double top = 0;
  for (const StreamRow& row : lane.streams) {
    if (row.spans.empty()) continue;
    svg += draw_row(row, top, estimate.step_seconds);
    top += kRowHeight;
  }
  return fmt::format("<h3>Rank {}</h3><svg viewBox=\"0 0 {} {}\">{}{}</svg>\n", lane.rank,
                     kLabelWidth + kStepWidth, top + kMemoryHeight + 6, svg,
                     draw_memory(lane, top + 3, estimate));
}

}  // namespace

std::string to_html(const Estimate& estimate) {
  const char* tone = estimate.fits ? "good" : "bad";
  std::ostringstream text;
  text << estimate;
  std::string html = internal::page_start(estimate.name);
  html += fmt::format(
      "<h1><span class=\"badge {0}\">{1}</span> {2}</h1><pre class=\"{0}\">{3}</pre>\n", tone,
      estimate.fits ? "fits" : "does not fit", escaped(estimate.name), escaped(text.str()));
  if (estimate.timeline) {
    html +=
        fmt::format("<h2>One step, of {:.3g} s</h2><p class=\"legend\">", estimate.step_seconds);
    for (size_t i = 0; i < kCategories.size(); ++i)
      html += fmt::format("<span><i class=\"key c{}\"></i>{}</span>", i, kCategories[i]);
    html += "</p>\n";
    for (const auto& [number, lane] : estimate.timeline->lanes) html += draw_rank(lane, estimate);
  }
  return html + "</body></html>\n";
}

std::string to_trace(const Estimate& estimate) {
  std::string events;
  int process = 0;
  int thread = 10'000'000;  // As on Linux, threads and processes draw their ids from one range.
  const auto write = [&](Json event) {
    event.update({{"pid", process}, {"tid", thread}});
    events += (events.empty() ? "" : ",\n") + internal::to_text(event);
  };
  const auto name = [&](const char* what, const std::string& text) {
    write({{"ph", "M"}, {"name", what}, {"args", {{"name", text}}}});
  };
  const internal::StepDrawing nothing;
  for (const auto& [number, lane] : (estimate.timeline ? *estimate.timeline : nothing).lanes) {
    ++process;
    for (const StreamRow& row : lane.streams) {
      if (row.spans.empty()) continue;
      ++thread;
      name("thread_name", row.name);
      for (const StepSpan& span : row.spans) {
        // In whole nanoseconds, so that rounding lets no two overlap.
        const double begin = std::round(span.begin * 1e9);
        write({{"ph", "X"},
               {"name", span.name},
               {"cat", span.category},
               {"ts", begin / 1e3},
               {"dur", std::max(std::round(span.end * 1e9) - begin - 1, 0.0) / 1e3}});
      }
    }
    name("process_name", fmt::format("rank {}", lane.rank));
    for (const auto& [moment, bytes] : lane.allocated_bytes)
      write({{"ph", "C"},
             {"name", "GPU memory"},
             {"ts", moment * 1e6},
             {"args", {{"bytes", bytes}}}});
  }
  return "{\"traceEvents\":[\n" + events + "\n]}\n";
}

}  // namespace lockstep::test
