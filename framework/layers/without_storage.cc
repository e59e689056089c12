#include "lockstep/framework/layers/without_storage.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "lockstep/framework/layers/internal/hollow.h"

namespace lockstep {
namespace internal {
namespace {

using Stack = torch::jit::Stack;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return name.starts_with("aten::") && std::ranges::count(names, name.substr(6)) > 0;
}

/// One call of an operator, which may be noted in a recipe in place of being run.
class HollowCall {
 public:
  HollowCall(const c10::OperatorHandle& op, const Stack& stack)
      : op_(op),
        name_(op.schema().name()),
        arguments_(torch::jit::last(stack, op.schema().arguments().size()).vec()) {}

  /// The result, or nothing if the operator has to run.
  std::optional<at::Tensor> note() {
    if (name_ == "aten::empty" && op_.schema().overload_name() == "memory_format") return empty();
    if (arguments_.empty() || !arguments_[0].isTensor()) return std::nullopt;
    const at::Tensor self = arguments_[0].toTensor();
    if (!self.key_set().has(kHollow)) return std::nullopt;
    if (name_ == "aten::detach") return self.variable_data();
    if (self.requires_grad() && at::GradMode::is_enabled()) return std::nullopt;
    if (name_ == "aten::select") return select(self);
    Hollow* hollow = hollow_of(self);
    if (hollow == nullptr || !has_only_numbers()) return std::nullopt;
    if (is_one_of(name_, {"normal_", "uniform_"})) return draw(self, *hollow);
    const bool fills = is_one_of(name_, {"fill_", "zero_"});
    if (fills) *hollow = hollow_zeros(self.scalar_type());
    const bool converts = name_ == "aten::_to_copy" && stays_plain();
    const bool pointwise = op_.hasTag(at::Tag::pointwise) && op_.schema().returns().size() == 1 &&
                           !op_.hasTag(at::Tag::nondeterministic_seeded);
    if (!fills && !converts && !pointwise) return std::nullopt;
    return then_apply(self, *hollow);
  }

 private:
  c10::IValue named(const char* argument) const {
    const std::optional<int> index = op_.schema().argumentIndexWithName(argument);
    return index ? arguments_[*index] : c10::IValue();
  }

  bool stays_plain() const {
    const auto is = [&](const char* argument, const c10::IValue& usual) {
      return named(argument).isNone() || named(argument) == usual;
    };
    return is("device", at::Device(at::kCPU)) && is("layout", at::kStrided) &&
           is("pin_memory", false) &&
           (is("memory_format", at::MemoryFormat::Contiguous) ||
            is("memory_format", at::MemoryFormat::Preserve));
  }

  bool has_only_numbers() const {
    return std::all_of(arguments_.begin() + 1, arguments_.end(), [](const c10::IValue& each) {
      if (!each.isTensor()) return !each.isList();
      const at::Tensor& tensor = each.toTensor();
      return tensor.defined() && tensor.dim() == 0 && tensor.is_cpu() && !tensor.requires_grad();
    });
  }

  std::optional<at::Tensor> empty() const {
    const at::DimVector sizes = arguments_[0].toDimVector();
    const at::ScalarType dtype = named("dtype").toOptional<at::ScalarType>().value_or(
        c10::get_default_dtype_as_scalartype());
    const bool has_elements = std::ranges::all_of(sizes, [](int64_t size) { return size > 0; });
    if (sizes.size() < 2 || !has_elements || !at::isFloatingType(dtype) || !stays_plain())
      return std::nullopt;
    return make_hollow(sizes, dtype, hollow_zeros(dtype));
  }

  // torch::nn::init measures a convolution's kernel by taking one.
  std::optional<at::Tensor> select(const at::Tensor& self) const {
    if (arguments_[1] != c10::IValue(0) || self.dim() < 2) return std::nullopt;
    const auto view = [self, index = arguments_[2].toInt()] {
      fill_in(self);
      return self.select(0, index);
    };
    return make_hollow(self.sizes().slice(1), self.scalar_type(), {.make_view = view});
  }

  /// Runs the operator on other values.
  std::function<at::Tensor(const at::Tensor&)> as_function() const {
    Stack others = arguments_;
    others[0] = {};
    for (c10::IValue& each : others) {
      if (each.isTensor() && !each.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
        each = each.toTensor().clone();
    }
    return [op = op_, others](const at::Tensor& values) {
      Stack stack = others;
      stack[0] = values;
      op.callBoxed(stack);
      return stack[0].toTensor();
    };
  }

  at::Tensor draw(const at::Tensor& self, Hollow& hollow) {
    const auto generator = arguments_.back().toOptional<at::Generator>();
    arguments_[0] = {};
    const auto draw = [op = op_, others = arguments_](const at::Tensor& values,
                                                      const at::Generator& own) {
      Stack stack = others;
      stack.front() = values;
      stack.back() = own;
      op.callBoxed(stack);
    };
    draw(at::empty({0}, self.scalar_type()), at::Generator());  // Bad arguments are refused now.
    hollow = {random_recipe(self.scalar_type(), draw),
              static_cast<uint64_t>(at::empty({}, at::kLong).random_(generator).item<int64_t>())};
    return self;
  }

  at::Tensor then_apply(const at::Tensor& self, Hollow& hollow) const {
    const auto function = as_function();
    const at::ScalarType dtype = function(at::empty({0}, self.scalar_type())).scalar_type();
    Hollow next = hollow;
    next.recipe = [before = hollow.recipe, function, kept = hollow.only.has_value()](
                      const Part& part, uint64_t seed) {
      const at::Tensor values = before(part, seed);
      return function(kept ? values.clone() : values);
    };
    if (!op_.schema().is_mutable()) return make_hollow(self.sizes(), dtype, std::move(next));
    hollow = std::move(next);
    return self;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  Stack arguments_;
};

void fill_in_all(const c10::IValue& value) {
  if (value.isTensor()) fill_in(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& each : value.toListRef()) fill_in_all(each);
}

void on_hollow_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  // These touch no values, or only through other operators, which come here in turn. A kernel that
  // writes through a pointer must never be given a hollow tensor.
  const bool is_factory = is_one_of(schema.name(), {"zeros", "ones", "full", "rand", "randn"});
  if ((is_factory && !schema.is_mutable()) ||
      is_one_of(schema.name(), {"to", "_has_compatible_shallow_copy_type", "requires_grad_"})) {
    return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kHollow),
                              stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard plain(kHollow);
  if (std::optional<at::Tensor> result = HollowCall(op, *stack).note()) {
    torch::jit::drop(*stack, schema.arguments().size());
    return stack->push_back(*std::move(result));
  }
  for (const c10::IValue& each : torch::jit::last(*stack, schema.arguments().size()))
    fill_in_all(each);
  op.callBoxed(stack);
}

}  // namespace

void intercept_hollow_tensors() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* all = new torch::Library(torch::Library::IMPL, "_", kHollow, __FILE__, __LINE__);
    all->fallback(torch::CppFunction::makeFromBoxedFunction<&on_hollow_operator>());
    return all;
  }();
}

}  // namespace internal

ScopedWithoutStorage::ScopedWithoutStorage() : guard_(internal::kHollow) {
  internal::intercept_hollow_tensors();
}

}  // namespace lockstep
