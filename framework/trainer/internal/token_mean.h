// Makes an optimizer step's gradient that of the mean over all its tokens, on all ranks. How many
// they are is known only after its last batch, so each batch adds a sum, and the total is divided.
#pragma once

#include "lockstep/framework/strategies/internal/batch_parts.h"

namespace lockstep::internal {

class TokenMean {
 public:
  /// What the backward pass starts from. A loss without tokens is divided by `parts`.
  static at::Tensor weigh(const Loss& loss, double parts);
  /// For a loss that is a step by itself. Every rank must call it, if the loss has tokens.
  static at::Tensor weigh_at_once(const Loss& loss, const Communicator& data);

  /// Once for each batch.
  void count(const Loss& loss);
  bool has_counted() const { return tokens_.defined(); }
  /// After the step's last backward pass. If any rank has counted, all must give `counted`.
  void finish(bool counted, const Optimizers& optimizers, const Communicator& data, CallSite site);

 private:
  at::Tensor tokens_;
  bool has_uncounted_ = false;
};

/// Multiplies each gradient once, though optimizers may share it.
void scale_gradients(const Optimizers& optimizers, const at::Tensor& factor);

}  // namespace lockstep::internal
