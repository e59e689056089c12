// Futures of work that may not have finished. The scheduler cannot see a wait on an unfinished
// future, so both kinds are complete at once, and carry an event that does the waiting.
#pragma once

#include <functional>
#include <vector>

#include <ATen/core/ivalue.h>

#include "lockstep/mocks/gpu/internal/order.h"

namespace lockstep::test::gpu_internal {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// As NCCL's: its wait() and its callbacks put their stream after `end`.
FuturePtr future_of_stream(const std::vector<at::Tensor>& values, c10::Device device,
                           const Mark& end);

/// Its wait() and its callbacks first call `hold`.
FuturePtr future_of_host(const std::vector<at::Tensor>& values, const std::function<void()>& hold);

/// What an event that this thread records stands for, if not its stream's work. Usually null.
const Mark* mark_to_record();

}  // namespace lockstep::test::gpu_internal
