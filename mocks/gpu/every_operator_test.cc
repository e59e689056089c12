// Calls each public aten operator with arguments made up from its schema. Whatever the CPU accepts
// must give the same results on a virtual GPU.

#include <optional>
#include <regex>
#include <set>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/torch.h>

#include "lockstep/mocks/gpu/internal/fixture.h"

namespace lockstep::test {
namespace {

using c10::IValue;
using c10::TypeKind;
using torch::Tensor;

/// One guess at what an operator's tensors and sizes should be.
struct Guess {
  std::vector<int64_t> shape;
  torch::Dtype dtype;
  int list_length;
};

const std::vector<Guess> kGuesses = {
    {{3}, torch::kDouble, 1},       {{3, 3}, torch::kDouble, 2},       {{3, 3}, torch::kLong, 2},
    {{3, 3, 3}, torch::kDouble, 1}, {{3, 3, 3, 3}, torch::kDouble, 2},
};

Tensor make_tensor(const c10::Argument& argument, const Guess& guess, c10::Device device) {
  const std::string& name = argument.name();
  const bool integral = name.starts_with("ind") || guess.dtype == torch::kLong;
  Tensor tensor =
      integral ? torch::randint(1, 3, guess.shape) : torch::rand(guess.shape, guess.dtype);
  if (name == "mask" || name == "condition") tensor = tensor > 0.5;
  if (argument.is_out()) tensor = tensor.new_empty({0});
  return tensor.to(device);
}

std::optional<IValue> make_value(const c10::Argument& argument, const c10::TypePtr& type,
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
std::optional<std::vector<IValue>> call(const c10::OperatorHandle& op, const Guess& guess,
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

void expect_same(const IValue& actual, const IValue& expected) {
  if (expected.isList()) {
    ASSERT_EQ(actual.toListRef().size(), expected.toListRef().size());
    for (size_t i = 0; i < expected.toListRef().size(); ++i) {
      expect_same(actual.toListRef()[i], expected.toListRef()[i]);
    }
  } else if (expected.isTensor() && expected.toTensor().defined()) {
    EXPECT_TRUE(MatchesCpu(actual.toTensor(), expected.toTensor(), 1e-10));
  } else if (!expected.isTensor() && !expected.isDevice()) {
    EXPECT_EQ(actual, expected);
  }
}

bool is_compared(const c10::OperatorHandle& op) {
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

using EveryOperator = OnFourGpus;

TEST_F(EveryOperator, GivesWhatTheCpuGives) {
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::set<std::string> compared;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = dispatcher.findOp(name).value();
    if (!is_compared(op)) continue;
    for (const Guess& guess : kGuesses) {
      SCOPED_TRACE(c10::str(name, " on ", guess.dtype, at::IntArrayRef(guess.shape)));
      std::optional<std::vector<IValue>> expected;
      try {
        expected = call(op, guess, kCpu);
      } catch (const std::exception&) {
        continue;
      }
      if (!expected) continue;
      compared.insert(c10::toString(name));
      try {
        const std::vector<IValue> actual = call(op, guess, kGpu).value();
        for (size_t i = 0; i < actual.size(); ++i) expect_same(actual[i], (*expected)[i]);
      } catch (const c10::Error& error) {
        ADD_FAILURE() << error.what_without_backtrace();
      }
    }
  }
  RecordProperty("operators", static_cast<int>(compared.size()));
  EXPECT_GT(compared.size(), 1500);
}

}  // namespace
}  // namespace lockstep::test
