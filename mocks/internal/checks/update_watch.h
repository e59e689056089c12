// Optimizer steps that change no parameter of one module, in one process.
#pragma once

#include <optional>
#include <span>

#include "lockstep/framework/host/observer.h"
#include "lockstep/framework/host/warning.h"
#include "lockstep/mocks/internal/checks/tensor_digest.h"

namespace lockstep::test::internal {

class UpdateWatch {
 public:
  struct Step {
    bool meant_to_change = true;
    /// Where they are known. Under ZeRO only they hold the gradients, or the values too.
    std::span<const torch::optim::Optimizer* const> optimizers;
    at::Tensor loss;
  };

  /// After a step, with a digest of each parameter.
  void add(const Parameters& parameters, std::span<const uint64_t> digests, const Step& step);
  /// The first step is known to have changed something.
  void note_change() { has_changed_ = true; }

  /// Ends the series.
  std::optional<Warning> take_warning();

 private:
  std::optional<uint64_t> values_;
  bool has_changed_ = false;
  bool had_gradients_ =
      false;  ///< After the last step that changed something, or the last idle one.
  int64_t idle_steps_ = 0;
};

}  // namespace lockstep::test::internal
