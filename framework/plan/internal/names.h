// The names by which options choose a strategy, an accelerator and a precision.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/framework/plan/plan.h"
#include "lockstep/framework/plan/resolve.h"

namespace lockstep::internal {

/// What the `accelerator` and `strategy` options say. Unset means "auto".
struct Choice {
  std::optional<AcceleratorKind> accelerator;
  std::optional<StrategyKind> strategy;
};

/// Each throws MisconfigurationError for an unknown name, and lists the known ones.
Choice parse_choice(const Request& request);
PrecisionKind parse_precision(std::string_view name);
StrategyKind strategy_named(std::string_view name);

}  // namespace lockstep::internal
