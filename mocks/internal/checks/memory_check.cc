#include "lockstep/mocks/internal/checks/memory_check.h"

#include <utility>

#include <fmt/format.h>

#include "lockstep/mocks/report/internal/text.h"

namespace lockstep::test::internal {

void MemoryCheck::add(int64_t step, int64_t bytes) {
  if (last_step_ == step) return;
  // The first step makes gradients and optimizer state, so a climb starts after it.
  const bool warm = last_step_.has_value() && current_.to > 0;
  if (warm && bytes > current_.to) {
    if (current_.steps++ == 0) current_.first_step = *last_step_;
    current_.to = bytes;
    if (current_.steps > longest_.steps) longest_ = current_;
  } else {
    current_ = {.from = bytes, .to = last_step_ ? bytes : 0};
    if (bytes < longest_.to) longest_ = {};  // It was given back, as outputs kept for an epoch are.
  }
  last_step_ = step;
}

std::optional<Warning> MemoryCheck::take_growth() {
  // State that is made on first use can take a few steps to level off.
  constexpr int64_t kStillClimbing = 3;
  constexpr int64_t kLevelledOff = 8;
  const MemoryCheck series = std::exchange(*this, {});
  const Climb& climb = series.current_.steps >= kStillClimbing ? series.current_ : series.longest_;
  if (&climb == &series.longest_ && climb.steps < kLevelledOff) return std::nullopt;
  return Warning{
      "memory_growth",
      fmt::format("GPU memory grew in each of {} steps from step {}, by {} on average. "
                  "Look for tensors that are kept, such as losses that are not detached.",
                  climb.steps, climb.first_step,
                  format_bytes((climb.to - climb.from) / climb.steps))};
}

std::optional<Warning> MemoryCheck::leftover(int64_t bytes_before, int64_t bytes_after) {
  if (bytes_after <= bytes_before) return std::nullopt;
  return Warning{"memory_left",
                 fmt::format("fit returned with {} more on the GPU than before it. The module or a "
                             "callback still holds tensors there.",
                             format_bytes(bytes_after - bytes_before))};
}

}  // namespace lockstep::test::internal
