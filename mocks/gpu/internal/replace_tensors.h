// Walks the tensors among an operator's arguments or results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace lockstep::test::gpu_internal {

/// At any depth, and also those that are undefined.
template <typename Function>
void for_each_tensor(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) function(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, function);
}

/// Replaces each tensor in `value`, at any depth. Lists are rebuilt, since the caller shares them.
template <typename Function>
void replace_tensors(c10::IValue& value, const Function& replace) {
  if (value.isTensor()) {
    at::Tensor& tensor = value.toTensor();
    tensor = replace(std::move(tensor));
  } else if (value.isList()) {
    const c10::impl::GenericList list = std::move(value).toList();
    c10::impl::GenericList replaced(list.elementType());
    replaced.reserve(list.size());
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue element = list.use_count() == 1 ? list.extract(i) : list.get(i);
      replace_tensors(element, replace);
      replaced.push_back(std::move(element));
    }
    value = replaced;
  }
}

}  // namespace lockstep::test::gpu_internal
