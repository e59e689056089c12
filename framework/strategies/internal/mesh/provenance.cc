#include "lockstep/framework/strategies/internal/mesh/provenance.h"

#include "lockstep/framework/internal/operator_inputs.h"

namespace lockstep::internal {
namespace {

thread_local Provenance* thread_provenance = nullptr;

struct Spoilt : at::ObserverContext {
  explicit Spoilt(const std::string& by) : origin(by) {}
  const std::string& origin;
};

void for_each_tensor_in(c10::ArrayRef<const c10::IValue> values, const auto& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) visit(value.toTensor());
    if (!value.isList()) continue;
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) visit(item.toTensor());
    }
  }
}

/// Whatever else these do, they do through other operators.
bool takes_only_a_shape(std::string_view name) {
  return name.ends_with("_like") || name.ends_with("_as") || name.starts_with("aten::new_");
}

}  // namespace

void Provenance::add(const at::Tensor& tensor, const std::string& origin) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  entries_.emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl(), &origin});
  if (callback_) return;
  thread_provenance = this;
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(&before, &after)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

const std::string* Provenance::origin_of(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const auto found = entries_.find(tensor.storage().unsafeGetStorageImpl());
  return found == entries_.end() ? nullptr : found->second.origin;
}

void Provenance::stop_if_all_are_gone() {
  std::erase_if(entries_, [](const auto& each) { return each.second.storage.expired(); });
  if (entries_.empty()) stop();
}

void Provenance::stop() {
  if (!callback_) return;
  at::removeCallback(*std::exchange(callback_, std::nullopt));
  thread_provenance = nullptr;
}

std::unique_ptr<at::ObserverContext> Provenance::before(const at::RecordFunction& call) {
  Provenance* self = thread_provenance;
  const std::string_view name = call.name();
  // `to` may be given another tensor to imitate. It copies through an operator that is seen here.
  if (self == nullptr || takes_only_a_shape(name) || name == "aten::to") return nullptr;
  const std::string* origin = nullptr;
  for_each_tensor_in(inputs_of(call), [&](const at::Tensor& each) {
    if (origin == nullptr) origin = self->origin_of(each);
  });
  if (origin == nullptr) return nullptr;
  if (name == "aten::_local_scalar_dense" || name == "aten::equal") self->read_ = origin;
  return std::make_unique<Spoilt>(*origin);
}

void Provenance::after(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context == nullptr || thread_provenance == nullptr) return;
  const std::vector<c10::IValue>& outputs = call.outputs();
  for_each_tensor_in({outputs.data(), outputs.size()}, [&](const at::Tensor& each) {
    thread_provenance->add(each, static_cast<Spoilt*>(context)->origin);
  });
}

}  // namespace lockstep::internal
