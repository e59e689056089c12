// What a real process tells its proxy about itself, and how the harness's structs travel.
#pragma once

#include <string>
#include <string_view>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/thrown.h"
#include "lockstep/mocks/process/internal/wire.h"
#include "lockstep/mocks/sim/internal/process.h"

namespace lockstep::test::internal {

// Structured bindings stop compiling when a struct gains a field that would be left behind.

inline auto fields(JobFacts& facts, Wire /*tag*/) {
  auto& [a, b, c, d, e, f, g, h, i, j, k] = facts;
  return std::tie(a, b, c, d, e, f, g, h, i, j, k);
}

inline auto fields(ProcessGroupOptions& options, Wire /*tag*/) {
  auto& [a, b, c, d, e, f] = options;
  return std::tie(a, b, c, d, e, f);
}

inline auto fields(CallSummary& call, Wire /*tag*/) {
  auto& [a, b, c, d, e, f, g, h, i, j, k, l] = call;
  return std::tie(a, b, c, d, e, f, g, h, i, j, k, l);
}

inline auto fields(Child& child, Wire /*tag*/) {
  auto& [rank, variables] = child;
  return std::tie(rank, variables);
}

inline auto fields(Warning& warning, Wire /*tag*/) {
  auto& [code, message] = warning;
  return std::tie(code, message);
}

using lockstep::internal::Thrown;

inline auto fields(Thrown& thrown, Wire /*tag*/) { return std::tie(thrown.type, thrown.message); }

/// The part of its record that a real process writes itself. Output, warnings and weights are moved
/// out, so that each travels once.
std::string take_record_update(Process& process);
/// Removes such an update from the front of `in`.
void apply_record_update(std::string_view& in, ProcessRecord& record);

}  // namespace lockstep::test::internal
