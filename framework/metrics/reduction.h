// How the copies of a metric's state that the ranks hold become one.
#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "lockstep/framework/errors.h"

namespace lockstep {

/// A metric was given inputs that it cannot use, or was called in a state that does not allow it.
class MetricError : public Error {
 public:
  using Error::Error;
};

enum class Reduce {
  kSum,
  /// Every rank has the same weight, whatever it has seen. For a mean over samples, keep a sum and
  /// a count instead.
  kMean,
  kMin,
  kMax,
  /// Along the first dimension, in rank order. A list becomes a list of one tensor, or of none.
  kCat,
  /// A tensor gains a first dimension, of ranks. A list holds every rank's items as they are.
  kNone,
};

/// Gets each rank's tensor, in rank order. For a list it gets the concatenated items of each rank
/// that has any, and is not called if none has. Its result must be a valid state in turn.
using CustomReduction = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

}  // namespace lockstep
