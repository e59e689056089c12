// Warns when a user's code takes a rank's part of the gradients for the whole, as clip_grad_norm_
// in a hook does under ZeRO or the pipeline.
#pragma once

#include <optional>

#include "lockstep/framework/strategies/internal/operator_watch.h"
#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// Code that skips a parameter without a gradient runs no operator, and could not be noticed. So
/// while it watches, those whose gradients are elsewhere have a zero in their place.
class GradientWatch {
 public:
  /// Once the strategy has wrapped the module.
  explicit GradientWatch(const Call& job);
  GradientWatch(const GradientWatch&) = delete;
  GradientWatch& operator=(const GradientWatch&) = delete;
  ~GradientWatch();

  /// The user's code runs from here on. Does nothing if the gradients are whole.
  void begin();
  /// Returns whether it was watching.
  bool end();

 private:
  void withdraw_zeros();

  std::string strategy_;
  std::vector<at::Tensor> elsewhere_;
  std::vector<unsigned> hooks_;
  std::vector<at::Tensor> slices_;  ///< What the optimizers step in their place.
  bool slices_are_whole_;
  at::Tensor zero_;
  std::optional<OperatorWatch> watch_;
  bool used_a_part_ = false;  ///< And no collective has followed, to add the other parts.
  bool used_nothing_ = false;
  bool warned_ = false;
};

}  // namespace lockstep::internal
