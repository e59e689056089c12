// What each stream of some ranks does during a step, and when.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "lockstep/mocks/internal/dry/tape.h"

namespace lockstep::test::internal {

struct StepSpan {
  std::string name;
  std::string_view category;  ///< A phase, "collective" or "transfer".
  double begin = 0;
  double end = 0;
};

struct StreamRow {
  std::string name;
  std::vector<StepSpan> spans;

  /// Joins it to the last one if a gap or a span would be shorter than `resolution`, in seconds.
  void add(const StepSpan& span, double resolution) {
    if (resolution > 0 && !spans.empty() && span.begin - spans.back().end < resolution) {
      StepSpan& last = spans.back();
      if ((last.category == span.category && span.end - span.begin < resolution) ||
          last.end - last.begin < resolution) {
        if (last.name != span.name) last.name = last.category;
        last.end = span.end;
        return;
      }
    }
    spans.push_back(span);
  }
};

struct RankDrawing {
  int rank = 0;
  std::vector<StreamRow> streams;
  std::vector<std::pair<double, int64_t>> allocated_bytes;  ///< From each moment on.
};

struct StepDrawing {
  double resolution = 0;
  std::map<size_t, RankDrawing> lanes;  ///< By the number of the tape.
};

inline std::string_view name_of(StepPhase phase) {
  constexpr std::array kNames{"setup", "forward", "backward", "recompute", "optimizer"};
  return kNames.at(static_cast<size_t>(phase));
}

}  // namespace lockstep::test::internal
