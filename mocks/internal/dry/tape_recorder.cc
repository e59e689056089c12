#include "lockstep/mocks/internal/dry/tape_recorder.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::test::internal {

using gpu_internal::Stream;
using EntryType = Tape::Entry::Type;

void TapeRecorder::start(const Stream& main) { number_of(main); }

uint16_t TapeRecorder::number_of(const Stream& stream) {
  const auto number = std::ranges::find(streams_, &stream) - streams_.begin();
  if (number == std::ssize(streams_)) {
    streams_.push_back(&stream);
    tape_.streams.push_back({stream.device, stream.is_backends});
  }
  return static_cast<uint16_t>(number);
}

void TapeRecorder::begin_batch() {
  phase_ = StepPhase::kForward;
  batch_has_forward_ = false;
  if (!streams_.empty()) tape_.batches.push_back({tape_.entries.size()});
}

void TapeRecorder::begin_forward() {
  phase_ = StepPhase::kForward;
  if (std::exchange(batch_has_forward_, true) && !streams_.empty())
    tape_.batches.back().push_back(tape_.entries.size());
}

// What follows a backward pass, such as the last reductions, still counts as that.
StepPhase TapeRecorder::phase() {
  if (torch::autograd::get_current_graph_task_id() < 0) return phase_;
  phase_ = StepPhase::kBackward;
  return c10::GradMode::is_enabled() ? StepPhase::kRecompute : phase_;
}

std::optional<size_t> TapeRecorder::add(Stream& stream, TapedKernel kernel) {
  ++stream.tick;
  if (streams_.empty()) return std::nullopt;
  kernel.phase = phase();
  if (kernel.phase == StepPhase::kRecompute) kernel.work.model_flops = 0;
  const size_t number = tape_.kernels.size();
  tape_.kernels.push_back(kernel);
  tape_.entries.push_back({EntryType::kKernel, number_of(stream), 0, static_cast<int32_t>(number)});
  return number;
}

void TapeRecorder::add(Stream& stream, TapedCollective collective) {
  ++stream.tick;
  if (streams_.empty()) return;
  tape_.entries.push_back({EntryType::kCollective, number_of(stream), 0,
                           static_cast<int32_t>(tape_.collectives.size())});
  tape_.collectives.push_back(std::move(collective));
}

void TapeRecorder::add_wait(const Stream* stream, const gpu_internal::Mark& mark) {
  if (streams_.empty()) return;
  for (const auto& [other, tick] : mark.ticks()) {
    if (stream != nullptr && stream->follows(*other, tick)) continue;
    tape_.entries.push_back({stream != nullptr ? EntryType::kWait : EntryType::kHostWait,
                             stream != nullptr ? number_of(*stream) : uint16_t{0},
                             number_of(*other), static_cast<int32_t>(other->tick - tick)});
  }
}

}  // namespace lockstep::test::internal
