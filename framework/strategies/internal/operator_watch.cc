#include "lockstep/framework/strategies/internal/operator_watch.h"

#include <algorithm>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/framework/internal/operator_inputs.h"

namespace lockstep::internal {
namespace {

thread_local std::vector<OperatorWatch*> thread_watches;
thread_local at::CallbackHandle thread_callback = 0;
thread_local bool thread_is_looking = false;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// An operator that is made of others is judged by those, which the dispatcher reports as well.
bool needs_values(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  if (name == "aten::_local_scalar_dense" || name == "aten::equal") return true;
  if (name.ends_with("_like") || name.ends_with("_as") || name.starts_with("aten::new_") ||
      name == "aten::detach_" || name == "aten::requires_grad_") {
    return false;
  }
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    const bool view = result.alias_info() != nullptr && !is_written(result);
    return !view && result.type()->kind() == c10::TypeKind::TensorType;
  });
}

}  // namespace

OperatorWatch::OperatorWatch(OnUse on_use, std::function<void()> on_collective)
    : on_use_(std::move(on_use)), on_collective_(std::move(on_collective)) {
  if (thread_watches.empty()) {
    thread_callback = at::addThreadLocalCallback(at::RecordFunctionCallback(&on_operator)
                                                     .needsInputs(true)
                                                     .scopes({at::RecordScope::FUNCTION}));
  }
  thread_watches.push_back(this);
}

OperatorWatch::~OperatorWatch() {
  std::erase(thread_watches, this);
  if (thread_watches.empty()) at::removeCallback(thread_callback);
}

void OperatorWatch::add(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.has_storage()) return;
  watched_.try_emplace(tensor.storage().unsafeGetStorageImpl(), name, tensor.storage());
}

std::unique_ptr<at::ObserverContext> OperatorWatch::on_operator(const at::RecordFunction& call) {
  if (std::exchange(thread_is_looking, true)) return nullptr;
  const auto done = c10::make_scope_exit([] { thread_is_looking = false; });
  for (const OperatorWatch* watch : thread_watches) watch->look_at(call);
  return nullptr;
}

at::Tensor OperatorWatch::watched_in(const c10::IValue& argument) const {
  if (argument.isTensorList()) {
    for (const c10::IValue& item : argument.toListRef()) {
      if (at::Tensor tensor = watched_in(item); tensor.defined()) return tensor;
    }
  }
  if (!argument.isTensor() || !argument.toTensor().has_storage()) return {};
  const at::Tensor& tensor = argument.toTensor();
  return watched_.contains(tensor.storage().unsafeGetStorageImpl()) ? tensor : at::Tensor();
}

void OperatorWatch::look_at(const at::RecordFunction& call) const {
  if (on_collective_ && std::string_view(call.name()).starts_with("c10d::")) {
    return on_collective_();
  }
  const auto inputs = inputs_of(call);
  at::Tensor used;
  for (size_t i = 0; i < inputs.size() && !used.defined(); ++i) used = watched_in(inputs[i]);
  if (!used.defined()) return;
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || !needs_values(op->schema())) return;
  Use use = op->hasTag(at::Tag::pointwise) ? Use::kReadEachElement : Use::kRead;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_written(op->schema().arguments()[i]) || !watched_in(inputs[i]).defined()) continue;
    used = watched_in(inputs[i]);
    use = Use::kChangeInPlace;
  }
  on_use_(watched_.at(used.storage().unsafeGetStorageImpl()).first, used, use);
}

}  // namespace lockstep::internal
