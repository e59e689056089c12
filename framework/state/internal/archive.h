// The zip archive that a PyTorch file is: written piece by piece, and checked before it is read.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <ATen/core/ivalue.h>

#include "lockstep/framework/state/internal/deferred.h"

namespace lockstep::internal {

using ChangeTensor = std::function<c10::IValue(const at::Tensor&)>;

/// A copy of `value` that shares no list or dictionary with it, and has `change` of each tensor.
c10::IValue map_tensors(const c10::IValue& value, const ChangeTensor& change);

/// Gives `sink` the bytes of to_bytes(value) in order, with one tensor at a time copied to the CPU.
/// `value` may hold stand-ins of `deferred`, all of which are fetched.
void write_archive(const c10::IValue& value, DeferredTensors& deferred,
                   const std::function<void(std::string_view)>& sink);

/// from_bytes without its checks, for what another rank has just written.
c10::IValue read_archive(std::string_view bytes);

/// The first record that does not match its checksum, which LibTorch does not look at, or nothing.
std::optional<std::string> damaged_record(std::string_view bytes);

}  // namespace lockstep::internal
