// GPU memory that grows with every step, or is left after `fit`, in one process.
#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/framework/host/warning.h"

namespace lockstep::test::internal {

class MemoryCheck {
 public:
  /// What the process holds between two steps, apart from the inputs that its metrics keep.
  void add(int64_t step, int64_t bytes);

  /// Ends the series.
  std::optional<Warning> take_growth();
  static std::optional<Warning> leftover(int64_t bytes_before, int64_t bytes_after);

 private:
  struct Climb {
    int64_t first_step = 0;
    int64_t steps = 0;
    int64_t from = 0;
    int64_t to = 0;
  };

  std::optional<int64_t> last_step_;
  Climb current_;
  Climb longest_;
};

}  // namespace lockstep::test::internal
