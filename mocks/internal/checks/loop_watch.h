// Follows the first steps of a hand-written loop through the dispatcher and the autograd engine.
// Such a loop shows its module only after a step, when the values that it started from are gone.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "lockstep/mocks/gpu/virtual_gpus.h"

namespace lockstep::test::internal {

/// A parameter, as the first backward pass that reached it found it.
struct ParameterStart {
  uint64_t digest = 0;
  bool uniform = false;
  bool averaged = false;  ///< Its gradient has been through a reduction since.
  uint64_t gradient = 0;  ///< The digest of its last one that was not zero, if that was watched.
};

/// It keeps no tensor's memory alive. Watching slows each operator, so it also stops by itself in a
/// program that notes no step.
class LoopWatch {
 public:
  /// Watches the calling thread. Only the first call counts.
  void start(const GpuProcess& gpus);
  /// What has been seen stays known.
  void stop();
  bool is_watching() const;

  /// What this rank gives to a reduction.
  void on_reduction(const std::vector<at::Tensor>& inputs);
  /// Returns GeneratorStates::drawn_from for a draw of the step that should be each rank's own.
  uint64_t end_step();

  std::optional<ParameterStart> start_of(const at::Tensor& parameter) const;
  bool saw_change_in(const std::vector<at::Tensor>& parameters) const;
  bool saw_backward() const;
  bool saw_send_or_receive() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace lockstep::test::internal
