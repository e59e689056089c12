#include "lockstep/scenarios/internal/figures.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/digest.h"
#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/scenarios/internal/markup.h"

namespace lockstep::test::internal {
namespace {

constexpr size_t kMostLanes = 16;
constexpr size_t kColours = 8;
constexpr size_t kMostCallsInStep = 12;
constexpr size_t kMostUnfinishedCalls = 3;
constexpr size_t kMostNodeBoxes = 48;

/// Ranks that made the same calls and ended alike.
struct Fold {
  const Lane* lane = nullptr;  ///< The first of them.
  std::vector<const Lane*> members;

  std::string label() const {
    std::vector<int> ranks;
    ranks.reserve(members.size());
    for (const Lane* member : members) ranks.push_back(member->rank);
    return format_ranks(ranks);
  }
};

uint64_t fingerprint(const Lane& lane) {
  lockstep::internal::Digest digest;
  digest.add(lane.state).add(lane.detail).add(lane.last_step);
  for (const Span& span : lane.spans) {
    digest.add(span.name).add(span.purpose).add(span.arguments).add(span.site);
    digest.add(span.step).add(span.completed ? 1 : 0);
  }
  for (const Mark& mark : lane.marks) digest.add(mark.text).add(mark.step);
  return digest.value();
}

/// In order of their lowest ranks. If there are too many, those that are not just waiting lead.
std::vector<Fold> fold(const std::vector<Lane>& lanes) {
  std::vector<Fold> folds;
  std::map<uint64_t, size_t> places;
  for (const Lane& lane : lanes) {
    const auto [place, is_new] = places.try_emplace(fingerprint(lane), folds.size());
    if (is_new) folds.push_back({.lane = &lane});
    folds[place->second].members.push_back(&lane);
  }
  if (folds.size() > kMostLanes) {
    std::ranges::stable_partition(folds,
                                  [](const Fold& each) { return each.lane->state != "waiting"; });
  }
  return folds;
}

std::string colour(size_t fold) { return fmt::format("c{}", fold % kColours); }

std::string describe(const Span& span) {
  std::string text = span.name;
  if (span.sequence > 0) text += fmt::format(" #{}", span.sequence);
  if (span.group > 0) text += fmt::format(" of group {}", span.group);
  if (!span.purpose.empty()) text += fmt::format(" ({})", span.purpose);
  for (const std::string& part : {span.arguments, span.site}) {
    if (!part.empty()) text += " " + part;
  }
  return escaped(text);
}

/// The earliest step in which any rank was held up or ended.
int64_t parting_step(const std::vector<Lane>& lanes) {
  int64_t step = INT64_MAX;
  for (const Lane& lane : lanes) {
    const auto held = std::ranges::find(lane.spans, false, &Span::completed);
    step = std::min(step, held != lane.spans.end() ? held->step : lane.last_step);
  }
  return step;
}

/// The steps in which something happened. Of many, the first and the last few, with a gap between.
std::vector<std::optional<int64_t>> choose_columns(std::span<const Fold> folds) {
  constexpr size_t kFirst = 2;
  constexpr size_t kLast = 5;
  std::set<int64_t> steps;
  for (const Fold& each : folds) {
    for (const Span& span : each.lane->spans) {
      if (span.completed) steps.insert(span.step);
    }
    for (const Mark& mark : each.lane->marks) steps.insert(mark.step);
  }
  std::vector<std::optional<int64_t>> columns(steps.begin(), steps.end());
  if (columns.size() > kFirst + kLast + 1) {
    columns.erase(columns.begin() + kFirst + 1, columns.end() - kLast);
    columns[kFirst].reset();
  }
  return columns;
}

std::string draw_step(const Lane& lane, int64_t step, std::set<std::string>& names) {
  std::string cell;
  size_t calls = 0;
  for (const Span& span : lane.spans) {
    if (span.step != step || !span.completed || ++calls > kMostCallsInStep) continue;
    names.insert(span.name);
    cell +=
        fmt::format(R"(<i class="call {}" title="{}"></i>)", escaped(span.name), describe(span));
  }
  if (calls > kMostCallsInStep) cell += fmt::format("<small>+{}</small>", calls - kMostCallsInStep);
  for (const Mark& mark : lane.marks) {
    if (mark.step == step) cell += fmt::format("<mark>{}</mark>", escaped(mark.text));
  }
  return cell;
}

std::string draw_ending(const Lane& lane) {
  std::string cell = fmt::format("<b>{}</b>", escaped(lane.state));
  if (!lane.detail.empty()) cell += ": " + escaped(lane.detail);
  size_t calls = 0;
  for (const Span& span : lane.spans) {
    if (span.completed || ++calls > kMostUnfinishedCalls) continue;
    cell += fmt::format(R"(<div class="open"><i class="call {}"></i> {}</div>)", escaped(span.name),
                        describe(span));
  }
  if (calls > kMostUnfinishedCalls) {
    cell += fmt::format("<small>and {} more</small>", calls - kMostUnfinishedCalls);
  }
  return cell;
}

std::string draw_lanes(const Timeline& timeline, const std::vector<Fold>& all) {
  const bool failed =
      std::ranges::any_of(all, [](const Fold& each) { return each.lane->state != "finished"; });
  const std::span folds(all.data(), std::min(all.size(), kMostLanes));
  const auto columns = choose_columns(folds);
  const char* before_steps = timeline.nodes.empty() ? "last calls" : "set-up";
  std::string html = R"(<h3>Ranks</h3><div class="wide"><table class="lanes"><tr><th></th>)";
  for (const auto& step : columns) {
    html += fmt::format("<th>{}</th>", !step       ? "…"
                                       : *step < 0 ? before_steps
                                                   : fmt::format("step {}", *step));
  }
  std::string ending = "end";
  if (failed) {
    const int64_t step = parting_step(timeline.lanes);
    const bool alike = std::ranges::all_of(all, [&](const Fold& each) {
      return each.lane->state == "failed" && each.lane->detail == all.front().lane->detail;
    });
    ending = all.size() > 1 && !alike ? "the ranks parted" : "it stopped";
    ending += step < 0 ? " here" : fmt::format(" in step {}", step);
  }
  const char* style = failed ? "end parted" : "end";
  html += fmt::format(R"(<th class="{}">{}</th></tr>)", style, ending);

  std::set<std::string> names;
  for (size_t i = 0; i < folds.size(); ++i) {
    html += fmt::format("\n<tr class=\"lane\"><th><i class=\"key {}\"></i>{}</th>", colour(i),
                        folds[i].label());
    for (const auto& step : columns) {
      html += fmt::format("<td><div>{}</div></td>",
                          step ? draw_step(*folds[i].lane, *step, names) : "…");
    }
    html += fmt::format(R"(<td class="{}">{}</td></tr>)", style, draw_ending(*folds[i].lane));
  }
  html += R"(</table></div><p class="legend">)";
  for (const std::string& name : names) {
    html += fmt::format(R"(<span><i class="call {0}"></i> {0}</span>)", escaped(name));
  }
  if (all.size() > folds.size()) {
    html += fmt::format("<span>{} more lanes are {}</span>", all.size() - folds.size(),
                        timeline.nodes.empty() ? "left out" : "in the trace only");
  }
  return html + "</p>\n";
}

/// A GPU, or a process that has none.
struct Seat {
  std::vector<int> ranks;
  std::string colour = "idle";
};

std::vector<std::vector<Seat>> seat_ranks(const Timeline& timeline,
                                          const std::vector<Fold>& folds) {
  std::vector<size_t> fold_of(timeline.lanes.size());
  for (size_t i = 0; i < folds.size(); ++i) {
    for (const Lane* lane : folds[i].members) fold_of[lane - timeline.lanes.data()] = i;
  }
  std::vector<std::vector<Seat>> nodes;
  nodes.reserve(timeline.nodes.size());
  for (const Timeline::Node& node : timeline.nodes) nodes.emplace_back(node.gpus);
  for (size_t i = 0; i < timeline.lanes.size(); ++i) {
    const Lane& lane = timeline.lanes[i];
    std::vector<Seat>& seats = nodes[lane.node];
    if (lane.gpus.empty()) seats.push_back({{lane.rank}, colour(fold_of[i])});
    for (const int gpu : lane.gpus) {
      seats[gpu].ranks.push_back(lane.rank);
      seats[gpu].colour = colour(fold_of[i]);
    }
  }
  return nodes;
}

/// One box for the nodes from `first` to `last`, which look alike.
std::string draw_box(const Timeline& timeline, const std::vector<std::vector<Seat>>& nodes,
                     size_t first, size_t last) {
  constexpr size_t kMostSeats = 64;
  std::string title = escaped(timeline.nodes[first].name);
  if (last > first) {
    std::vector<int> ranks;
    for (size_t node = first; node <= last; ++node) {
      for (const Seat& seat : nodes[node])
        ranks.insert(ranks.end(), seat.ranks.begin(), seat.ranks.end());
    }
    title += fmt::format(" … {} <small>{} nodes, {}</small>", escaped(timeline.nodes[last].name),
                         last - first + 1, ranks.empty() ? "idle" : format_ranks(ranks));
  }
  std::string html = fmt::format(R"(<div class="node"><div>{}</div>)", title);
  const std::vector<Seat>& seats = nodes[first];
  for (size_t i = 0; i < std::min(seats.size(), kMostSeats); ++i) {
    const std::string who = seats[i].ranks.empty() ? "idle"
                            : last > first         ? fmt::format("×{}", last - first + 1)
                                                   : format_ranks(seats[i].ranks);
    const bool is_gpu = std::cmp_less(i, timeline.nodes[first].gpus);
    html += fmt::format(R"(<span class="seat {}"><small>{}</small>{}</span>)", seats[i].colour,
                        is_gpu ? fmt::format("GPU {}", i) : "CPU", who);
  }
  if (seats.size() > kMostSeats)
    html += fmt::format("<small>+{}</small>", seats.size() - kMostSeats);
  return html + "</div>\n";
}

std::string draw_nodes(const Timeline& timeline, const std::vector<Fold>& folds) {
  constexpr size_t kUnfoldedNodes = 4;
  if (timeline.nodes.empty()) return {};
  const auto nodes = seat_ranks(timeline, folds);
  const auto alike = [&](size_t one, size_t other) {
    return nodes.size() > kUnfoldedNodes &&
           timeline.nodes[one].gpus == timeline.nodes[other].gpus &&
           std::ranges::equal(nodes[one], nodes[other], {}, &Seat::colour, &Seat::colour);
  };
  std::string html = R"(<h3>Nodes</h3><div class="nodes">)";
  size_t first = 0;
  for (size_t boxes = 0; first < nodes.size() && boxes < kMostNodeBoxes; ++boxes) {
    size_t last = first;
    while (last + 1 < nodes.size() && alike(first, last + 1)) ++last;
    html += draw_box(timeline, nodes, first, last);
    first = last + 1;
  }
  if (first < nodes.size())
    html += fmt::format("<small>and {} more nodes</small>", nodes.size() - first);
  return html + "</div>\n";
}

int64_t peak_of(const Lane* lane) {
  return lane->memory.empty() ? 0 : std::ranges::max(lane->memory, {}, &MemorySample::bytes).bytes;
}

/// The most held in each of `width` columns that has a sample. Set-up and the steps from
/// `first` on, `slots` in all, share them equally.
std::map<int, int64_t> memory_by_column(const Lane& lane, int64_t first, int64_t slots, int width) {
  std::map<int, int64_t> columns;
  for (auto begin = lane.memory.begin(); begin != lane.memory.end();) {
    const auto end = std::find_if(begin, lane.memory.end(), [&](const MemorySample& next) {
      return next.step != begin->step;
    });
    for (auto sample = begin; sample != end; ++sample) {
      const double within = static_cast<double>(sample - begin) / static_cast<double>(end - begin);
      const double share =
          (static_cast<double>(std::max<int64_t>(sample->step - first + 1, 0)) + within) /
          static_cast<double>(slots);
      int64_t& most = columns[static_cast<int>(share * width)];
      most = std::max(most, sample->bytes);
    }
    begin = end;
  }
  return columns;
}

std::string draw_memory(const Timeline& timeline, const std::vector<Fold>& folds) {
  constexpr int kWidth = 860;
  constexpr int kHeight = 80;
  int64_t peak = 0;
  int64_t first = INT64_MAX;  // Above 0 after resuming.
  int64_t last = -1;
  for (const Lane& lane : timeline.lanes) {
    peak = std::max(peak, peak_of(&lane));
    for (const MemorySample& sample : lane.memory) {
      if (sample.step >= 0) first = std::min(first, sample.step);
      last = std::max(last, sample.step);
    }
  }
  if (peak == 0) return {};
  first = std::min(first, last + 1);
  const int64_t slots = last - first + 2;
  std::string html = fmt::format(
      R"(<h3>GPU memory <small>of each lane's fullest rank</small></h3>)"
      R"(<svg viewBox="-80 -10 {0} {1}" role="img" aria-label="GPU memory over time">)"
      R"(<path class="axis" d="M0 0V{2}H{3}"/><text x="-8" y="4" text-anchor="end">{4}</text>)"
      R"(<text x="-8" y="{2}" text-anchor="end">0</text>)",
      kWidth + 120, kHeight + 30, kHeight, kWidth, format_bytes(peak));
  for (int64_t step = first; step <= last; step += slots / 10 + 1) {
    html +=
        fmt::format(R"(<path class="axis" d="M{0} {1}v4"/><text x="{0}" y="{2}">step {3}</text>)",
                    (step - first + 1) * kWidth / slots, kHeight, kHeight + 16, step);
  }
  for (size_t i = 0; i < std::min(folds.size(), kMostLanes); ++i) {
    const Lane* fullest = std::ranges::max(folds[i].members, {}, peak_of);
    std::string path = fmt::format("M0 {}", kHeight);
    for (const auto& [x, bytes] : memory_by_column(*fullest, first, slots, kWidth)) {
      const double share = static_cast<double>(bytes) / static_cast<double>(peak);
      path += fmt::format("H{}V{:.1f}", x, kHeight * (1 - share));
    }
    html += fmt::format(R"(<path class="memory {}" d="{}h8"><title>rank {}: {}</title></path>)",
                        colour(i), path, fullest->rank, format_bytes(peak_of(fullest)));
  }
  return html + "</svg>\n";
}

}  // namespace

std::string draw_timeline(const Timeline& timeline) {
  if (timeline.lanes.empty()) return {};
  const std::vector<Fold> folds = fold(timeline.lanes);
  return draw_lanes(timeline, folds) + draw_nodes(timeline, folds) + draw_memory(timeline, folds);
}

}  // namespace lockstep::test::internal
