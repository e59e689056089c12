// For tests: calls an aten operator with arguments that are made up from its schema.
#pragma once

#include <optional>
#include <regex>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/torch.h>

namespace lockstep::test::made_up {

using c10::IValue;
using c10::TypeKind;
using torch::Tensor;

/// One guess at what an operator's tensors and sizes should be.
struct Guess {
  std::vector<int64_t> shape;
  torch::Dtype dtype;
  int list_length;
};

inline const std::vector<Guess> kGuesses = {
    {{3}, torch::kDouble, 1},       {{3, 3}, torch::kDouble, 2},       {{3, 3}, torch::kLong, 2},
    {{3, 3, 3}, torch::kDouble, 1}, {{3, 3, 3, 3}, torch::kDouble, 2},
};

inline Tensor make_tensor(const c10::Argument& argument, const Guess& guess, c10::Device device) {
  const std::string& name = argument.name();
  const bool integral = name.starts_with("ind") || guess.dtype == torch::kLong;
  Tensor tensor =
      integral ? torch::randint(1, 3, guess.shape) : torch::rand(guess.shape, guess.dtype);
  if (name == "mask" || name == "condition") tensor = tensor > 0.5;
  if (argument.is_out()) tensor = tensor.new_empty({0});
  return tensor.to(device);
}

inline std::optional<IValue> make_value(const c10::Argument& argument, const c10::TypePtr& type,
                                        const Guess& guess, c10::Device device) {
  switch (type->kind()) {
    case TypeKind::TensorType:
      return make_tensor(argument, guess, device);
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return argument.name().starts_with("dim") ? 0 : 1;
    case TypeKind::NumberType:
      return 2;
    case TypeKind::FloatType:
      return 0.5;
    case TypeKind::BoolType:
      return true;
    case TypeKind::OptionalType:
      return argument.name() == "device" ? IValue(device) : IValue();
    case TypeKind::ListType: {
      c10::impl::GenericList list(type->containedType(0));
      for (int i = 0; i < argument.N().value_or(guess.list_length); ++i) {
        const auto element = make_value(argument, list.elementType(), guess, device);
        if (!element) return std::nullopt;
        list.push_back(*element);
      }
      return list;
    }
    default:
      return std::nullopt;
  }
}

/// The results, then the arguments as the call left them. Nothing if no call can be made up.
inline std::optional<std::vector<IValue>> call(const c10::OperatorHandle& op, const Guess& guess,
                                               c10::Device device) {
  torch::manual_seed(0);
  std::vector<IValue> arguments;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto value = argument.default_value() && argument.name() != "device"
                           ? argument.default_value()
                           : make_value(argument, argument.real_type(), guess, device);
    if (!value) return std::nullopt;
    arguments.push_back(*value);
  }
  torch::manual_seed(1);
  std::vector<IValue> stack = arguments;
  op.callBoxed(stack);
  stack.insert(stack.end(), arguments.begin(), arguments.end());
  return stack;
}

inline bool is_compared(const c10::OperatorHandle& op) {
  static const std::regex kPublic("aten::[a-z].*");
  static const std::regex kLeftOut(
      "empty"                               // Uninitialized values.
      "|get_device"                         // Rightly differs.
      "|sparse|histogram"                   // Refused by name.
      "|backward|_cell|quantized|fbgemm");  // Their CPU kernels trust their arguments, and crash.
  const bool has_kernel =
      op.hasSchema() && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
  const std::string& name = op.operator_name().name;
  return has_kernel && std::regex_match(name, kPublic) && !std::regex_search(name, kLeftOut);
}

/// Made-up arguments draw hundreds of deprecation notices.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace lockstep::test::made_up
