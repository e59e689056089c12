// A strategy that runs a batch's forward and backward passes in an order of its own, as a pipeline
// does with microbatches.
#pragma once

#include <functional>

#include "lockstep/framework/strategies/internal/batch_parts.h"

namespace lockstep::internal {

class LogBook;

/// What such a strategy needs of the loop.
struct Interleaving {
  /// What to differentiate for a part that has this share of the batch's samples.
  std::function<at::Tensor(const Loss& part, double share)> weigh;
  bool reduce = true;  ///< As in BackwardOptions.
  CallSite site;
  LogBook* logs = nullptr;
};

class InterleavingStrategy : public Strategy {
 public:
  using Strategy::Strategy;

  /// `strategy` if it interleaves the module that it has placed, and otherwise null.
  static InterleavingStrategy* of(Strategy& strategy) {
    auto* able = dynamic_cast<InterleavingStrategy*>(&strategy);
    return able != nullptr && able->interleaves() ? able : nullptr;
  }

  /// Takes the place of training_step and backward. It returns the same on all ranks that share the
  /// batch.
  virtual Loss interleaved_step(const Batch& batch, int64_t index, const Interleaving& loop) = 0;

 private:
  virtual bool interleaves() const = 0;
};

}  // namespace lockstep::internal
