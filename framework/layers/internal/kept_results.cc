#include "lockstep/framework/layers/internal/kept_results.h"

#include <algorithm>

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

// It lies below autograd, which so builds the same graph either way. LibTorch leaves it unused.
constexpr c10::DispatchKey kKeeping = c10::DispatchKey::Fake;

thread_local KeptResults* thread_results = nullptr;

// Batched products are left out: they are the scores of plain attention, which grow with the
// square of the length. So is attention with dropout, without which later draws would differ.
bool is_costly(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = schema.name();
  if (schema.is_mutable()) return false;
  if (name == "aten::mm" || name == "aten::addmm" || name == "aten::convolution") return true;
  if (!name.starts_with("aten::_scaled_dot_product_")) return false;
  const std::optional<int> dropout = schema.argumentIndexWithName("dropout_p");
  return dropout && arguments[*dropout].toDouble() == 0;
}

bool shares_memory(const c10::IValue& value, const at::Tensor& tensor) {
  return value.isTensor() && value.toTensor().has_storage() && tensor.has_storage() &&
         value.toTensor().is_alias_of(tensor);
}

}  // namespace

void KeptResults::intercept(c10::function_ref<void()> run) {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* all = new torch::Library(torch::Library::IMPL, "_", kKeeping, __FILE__, __LINE__);
    all->fallback(torch::CppFunction::makeFromBoxedFunction<&KeptResults::on_operator>());
    return all;
  }();
  const c10::impl::IncludeDispatchKeyGuard include(kKeeping);
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(thread_results, this)] { thread_results = outer; });
  run();
}

void KeptResults::record(c10::function_ref<void()> run) { intercept(run); }

void KeptResults::replay(c10::function_ref<void()> run) {
  replaying_ = true;
  entries_.empty() ? run() : intercept(run);
}

void KeptResults::forget(const at::Tensor& tensor) {
  for (auto& [op, results] : entries_) {
    if (std::ranges::any_of(results, [&](auto& each) { return shares_memory(each, tensor); }))
      results.clear();
  }
}

void KeptResults::forget_all(const c10::IValue& value) {
  if (value.isTensor()) forget(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& each : value.toListRef()) forget_all(each);
}

// Versions would not do: the result of matmul is a view that has a version of its own.
void KeptResults::copy_before_writing(const c10::IValue& written) {
  if (written.isList()) {
    for (const c10::IValue& each : written.toListRef()) copy_before_writing(each);
  }
  if (!written.isTensor()) return;
  for (auto& [op, results] : entries_) {
    for (c10::IValue& each : results) {
      if (shares_memory(each, written.toTensor())) each = each.toTensor().clone();
    }
  }
}

void KeptResults::on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                              torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard exclude(kKeeping);
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKeeping),
                       stack);
  };
  KeptResults* self = thread_results;
  if (self == nullptr) return run();
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  if (!is_costly(schema, arguments)) {
    for (size_t i = 0; i < arguments.size() && !self->replaying_; ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (alias != nullptr && alias->isWrite()) self->copy_before_writing(arguments[i]);
      // A collective may write to it, and a rank's part of a sum is as large as the whole.
      if (schema.name().starts_with("c10d::")) self->forget_all(arguments[i]);
    }
    return run();
  }
  if (!self->replaying_) {
    run();
    Entry& entry = self->entries_.emplace_back(Entry{op});
    // As in torchtitan. With all of them, little more than the norms would be saved.
    if (!schema.name().starts_with("aten::_scaled") && self->products_++ % 2 == 1) return;
    for (const c10::IValue& each : torch::jit::last(*stack, schema.returns().size())) {
      const bool has_graph = each.isTensor() && each.toTensor().defined();
      entry.results.push_back(has_graph ? each.toTensor().variable_data() : each);
    }
    return;
  }
  if (self->entries_.empty() || self->entries_.front().op != op) {
    throw Error("A unit that is recomputed took another path this time, at " + schema.name() + ".");
  }
  const Entry entry = std::move(self->entries_.front());
  self->entries_.pop_front();
  if (entry.results.empty()) return run();
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), entry.results.begin(), entry.results.end());
}

}  // namespace lockstep::internal
