// How observations travel from a real process to the checks in its supervisor.
#pragma once

#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/process/internal/wire.h"

namespace lockstep::test::internal {

inline auto fields(StepObservation& step, Wire /*tag*/) {
  auto& [a, b, c, d, e, f, g] = step;
  return std::tie(a, b, c, d, e, f, g);
}

inline auto fields(NonFiniteObservation& non_finite, Wire /*tag*/) {
  auto& [a, b, c] = non_finite;
  return std::tie(a, b, c);
}

inline auto fields(PassObservation& pass, Wire /*tag*/) {
  auto& [a, b, c, d, e, f, g, h, i, j, k, l, m] = pass;
  return std::tie(a, b, c, d, e, f, g, h, i, j, k, l, m);
}

inline auto fields(Observation& observation, Wire /*tag*/) {
  auto& [a, b, c] = observation;
  return std::tie(a, b, c);
}

}  // namespace lockstep::test::internal
