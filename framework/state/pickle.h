// Values as the bytes of a PyTorch file, which Python's torch.load opens with its defaults.
#pragma once

#include <string>
#include <string_view>

#include <ATen/core/ivalue.h>

namespace lockstep {

/// Tensors are saved as CPU tensors. The same value always gives the same bytes.
std::string to_bytes(const c10::IValue& value);

/// Tensors are loaded on the CPU, wherever they were saved from. Throws CheckpointError, naming
/// `what`, for bytes that are truncated, damaged or not a PyTorch file.
c10::IValue from_bytes(std::string_view bytes, const std::string& what = "the data");

}  // namespace lockstep
