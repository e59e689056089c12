// Which pipeline stage runs each unit.
#pragma once

#include <vector>

#include "lockstep/framework/layers/internal/unit_call.h"

namespace lockstep::internal {

/// As equal as can be, with the longer stages first.
std::vector<int64_t> even_balance(int64_t layers, int64_t stages);

/// By unit. What is divided are the outermost units that stand in a list, or all of those if none
/// does. Any other goes with the one before it, or to the first stage. `owner` names their holder
/// in errors.
std::vector<int> assign_stages(const std::vector<FoundUnit>& units, int stages,
                               std::vector<int64_t> balance, std::string_view owner);

}  // namespace lockstep::internal
