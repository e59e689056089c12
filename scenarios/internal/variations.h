// Scenarios made from a scenario: without faults, with more of them, and smaller. All are the plain
// JSON of a Document.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/scenarios/internal/schema.h"

namespace lockstep::test::internal {

struct Extent {
  int ranks = 0;
  int64_t steps = 0;
};

/// Whether it stages a failure other than a signal, and has restarts to get past it.
bool stages_a_recovery(const Json& scenario);

/// Without the events that can end an attempt, and without restarts.
Json uninterrupted(Json scenario);

/// With this seed, and with the faults, restarts and checkpoints that it draws.
Json with_faults(Json scenario, const Extent& extent, uint64_t seed);

/// Each is smaller in one respect. Those that gain most come first.
std::vector<Json> smaller_than(const Json& scenario, const Extent& extent);

/// A line for each section and each event.
std::string to_yaml(const Json& scenario);

}  // namespace lockstep::test::internal
