// How the weights that two runs ended with differ.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/mocks/report/report.h"
#include "lockstep/testing/internal/replay.h"

namespace lockstep::test::internal {

struct Tolerance {
  double rtol = 0;
  double atol = 0;
  /// If set, that of the run: a tensor may then also differ by what 16 bits make of its updates.
  std::optional<PrecisionKind> precision;
};

struct Difference {
  std::string name;
  at::Tensor actual;  ///< Both are float64.
  at::Tensor wanted;
};

/// Buffers come first, since the forward pass writes them before the optimizer writes parameters.
/// `history` is that of `wanted`, and needs only is_buffer unless the tolerance has a precision.
std::vector<Difference> find_differences(const Report& actual, const Report& wanted,
                                         const History& history, const Tolerance& tolerance);

/// Such as "net.1.running_mean by 0.25, and in 4 more". There must be one.
std::string describe(const std::vector<Difference>& differences);

/// The factor by which the actual last update is a multiple of the wanted one, if it is one.
std::optional<double> ratio_of_updates(const Difference& difference, const TensorHistory& history);

}  // namespace lockstep::test::internal
