// Builds a strategy from the parts that its name stands for.
#pragma once

#include <memory>

#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

/// Throws MisconfigurationError for an option that the strategy cannot honour.
std::shared_ptr<Strategy> make_strategy(StrategyKind kind, const StrategyOptions& options);

}  // namespace lockstep::internal
