// Warns when a user's code takes a rank's part of the gradients for the whole, as clip_grad_norm_
// in a hook does under ZeRO or the pipeline.
#pragma once

#include <optional>

#include "lockstep/framework/strategies/internal/operator_watch.h"
#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// Code that skips a parameter without a gradient runs no operator, and could not be noticed. So
/// while it watches, those whose gradients are elsewhere have zeros in their place.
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
  struct Absent {
    at::Tensor parameter;
    unsigned hook = 0;
    at::Tensor zeros;  ///< Defined while it is the parameter's gradient. It takes no memory.
  };

  static void withdraw(Absent& absent);
  void on_use(bool absent, const at::Tensor& tensor, OperatorWatch::Use use);
  bool any_gradient_was_replaced() const;

  std::string strategy_;
  std::vector<Absent> absent_;
  std::vector<at::Tensor> slices_;  ///< What the optimizers step in their place.
  std::vector<at::Tensor> slice_gradients_;
  bool slices_are_whole_;
  at::Tensor zero_;
  at::Tensor scratch_;  ///< Takes what is written to the zeros.
  std::optional<OperatorWatch> watch_;
  // A part has been read, and no collective has followed that could add the other parts.
  bool read_a_part_ = false;
  bool read_its_elements_ = false;
  bool misused_ = false;
  bool warned_ = false;
};

}  // namespace lockstep::internal
