// Sets aside the dumps that an earlier run, or an earlier moment of this one, has left behind.
#pragma once

#include <span>
#include <vector>

#include "lockstep/mocks/flight_recorder/internal/dump.h"

namespace lockstep::test::internal::recorder {

struct SortedDumps {
  std::vector<const Dump*> current;  ///< At most one for each rank and backend.
  std::vector<const Dump*> stale;
  /// Among the current ones. Only their times are old, as a clock that is behind would make them.
  std::vector<const Dump*> doubtful;
};

SortedDumps sort_out_stale(std::span<const Dump> dumps);

}  // namespace lockstep::test::internal::recorder
