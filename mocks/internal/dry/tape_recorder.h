// Writes a rank's tape, and knows which part of a step the rank is in.
#pragma once

#include <optional>

#include "lockstep/mocks/gpu/internal/order.h"
#include "lockstep/mocks/internal/dry/tape.h"

namespace lockstep::test::internal {

class TapeRecorder {
 public:
  /// Until then, work only takes its place in the order of the streams.
  void start(const gpu_internal::Stream& main);
  Tape take() { return std::exchange(tape_, {}); }

  void begin_batch();
  void begin_forward();
  void begin_optimizer() { phase_ = StepPhase::kOptimizer; }
  StepPhase phase();

  /// Returns its number on the tape, if that has started.
  std::optional<size_t> add(gpu_internal::Stream& stream, TapedKernel kernel);
  TapedKernel& kernel(size_t number) { return tape_.kernels[number]; }
  void add(gpu_internal::Stream& stream, TapedCollective collective);
  /// Without a stream, the host waits.
  void add_wait(const gpu_internal::Stream* stream, const gpu_internal::Mark& mark);

 private:
  uint16_t number_of(const gpu_internal::Stream& stream);

  Tape tape_;
  std::vector<const gpu_internal::Stream*> streams_;
  StepPhase phase_ = StepPhase::kSetup;
  bool batch_has_forward_ = false;
};

}  // namespace lockstep::test::internal
