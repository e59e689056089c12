#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/scenarios/internal/report_json.h"
#include "lockstep/scenarios/pictures.h"

namespace lockstep::test {
namespace {

using internal::Json;

class TraceWriter {
 public:
  /// A result's attempts follow each other in time.
  void add(const ScenarioResult& result, bool named) {
    ids_.clear();
    prefix_ = named ? result.name + ": " : "";
    start_ = {};
    for (const Attempt& attempt : result.report.attempts) {
      const Timeline& timeline = attempt.timeline;
      for (const Lane& lane : timeline.lanes) add(lane, timeline);
      if (timeline.lanes.empty()) enter(0, "job");
      write({{"ph", "i"},
             {"s", "g"},
             {"name", prefix_ + std::string(to_string(attempt.outcome))},
             {"ts", time(timeline.end)},
             {"args", {{"message", attempt.message}}}});
      start_ += timeline.end;
    }
  }

  std::string text() const { return "{\"traceEvents\":[\n" + events_ + "\n]}\n"; }

 private:
  static constexpr size_t kFirstThread = 10'000'000;

  static double microseconds(Moment moment) {
    return std::chrono::duration<double, std::micro>(moment).count();
  }
  double time(Moment moment) const { return microseconds(start_ + moment); }

  void write(Json event, size_t row = 0) {
    event["pid"] = process_;
    // As on Linux, threads and processes draw their ids from one range.
    event["tid"] =
        threads_.try_emplace({process_, row}, kFirstThread + threads_.size()).first->second;
    events_ += (events_.empty() ? "" : ",\n") + internal::to_text(event);
  }

  void enter(int rank, const std::string& name) {
    const auto [entry, is_new] = ids_.try_emplace(rank, processes_ + 1);
    process_ = entry->second;
    if (!is_new) return;
    ++processes_;
    write({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", prefix_ + name}}}});
  }

  void add(const Lane& lane, const Timeline& timeline) {
    std::string place = timeline.nodes[lane.node].name;
    if (!lane.gpus.empty()) place += fmt::format(", GPU {}", fmt::join(lane.gpus, ","));
    enter(lane.rank, fmt::format("rank {} ({})", lane.rank, place));

    // The slices of one thread must nest, so calls that are under way together get a row each.
    std::vector<Moment> busy_until;
    for (const Span& span : lane.spans) {
      const size_t row =
          std::ranges::find_if(busy_until, [&](Moment end) { return end < span.begin; }) -
          busy_until.begin();
      if (row == busy_until.size()) {
        busy_until.emplace_back();
        write({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", "collectives"}}}}, row);
      }
      busy_until[row] = span.end;
      write(slice(span), row);
    }
    for (const Mark& mark : lane.marks) {
      write({{"ph", "i"}, {"s", "p"}, {"name", mark.text}, {"ts", time(mark.time)}});
    }
    for (const MemorySample& sample : lane.memory) {
      write({{"ph", "C"},
             {"name", "GPU memory"},
             {"ts", time(sample.time)},
             {"args", {{"bytes", sample.bytes}}}});
    }
  }

  Json slice(const Span& span) const {
    Json facts{{"completed", span.completed}};
    if (span.step >= 0) facts["step"] = span.step;
    if (span.sequence > 0) facts.update({{"group", span.group}, {"sequence", span.sequence}});
    if (!span.arguments.empty()) facts["arguments"] = span.arguments;
    if (!span.site.empty()) facts["site"] = span.site;
    return {{"ph", "X"},
            {"name", span.purpose.empty() ? span.name : span.name + " (" + span.purpose + ")"},
            {"cat", span.completed ? "completed" : "unfinished"},
            {"ts", time(span.begin)},
            {"dur", microseconds(span.end - span.begin)},
            {"args", facts}};
  }

  std::string events_;
  std::string prefix_;
  Moment start_{};
  int processes_ = 0;
  int process_ = 0;
  std::map<int, int> ids_;  ///< Of this result's processes, by rank.
  std::map<std::pair<int, size_t>, size_t> threads_;
};

}  // namespace

std::string to_trace(const std::vector<ScenarioResult>& results) {
  TraceWriter writer;
  for (const ScenarioResult& result : results) writer.add(result, results.size() > 1);
  return writer.text();
}

}  // namespace lockstep::test
