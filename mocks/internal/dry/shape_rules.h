// Shape functions for operators that LibTorch's C++ has none for, or none that a GPU would agree
// with. They take and give meta tensors.
#pragma once

#include <span>

#include <ATen/core/dispatch/Dispatcher.h>

namespace lockstep::test::internal {

/// Gives the results of the operator's functional form.
using ShapeRule = torch::jit::Stack (*)(std::span<const c10::IValue> arguments);

/// Null if there is none.
ShapeRule shape_rule_for(const c10::OperatorName& name);

/// Whether each element of its result depends only on the same elements of its inputs.
bool is_element_wise(const c10::OperatorHandle& op);
/// For such an operator with a CPU kernel and one result.
at::Tensor element_wise_result(const c10::OperatorHandle& op,
                               std::span<const c10::IValue> arguments);

/// "add" for "aten::add_".
std::string_view plain_name_of(const c10::OperatorName& name);

}  // namespace lockstep::test::internal
