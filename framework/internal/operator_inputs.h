// The arguments of an operator, for a callback of LibTorch's dispatcher that has asked for them.
#pragma once

#include <ATen/record_function.h>

namespace lockstep::internal {

/// Use it in place of RecordFunction::inputs(). Without NDEBUG, that asserts a flag which a release
/// build of LibTorch does not have.
c10::ArrayRef<const c10::IValue> inputs_of(const at::RecordFunction& call);

}  // namespace lockstep::internal
