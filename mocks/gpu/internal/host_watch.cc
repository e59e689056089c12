#include "lockstep/mocks/gpu/internal/host_watch.h"

#include <algorithm>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/framework/internal/operator_inputs.h"
#include "lockstep/mocks/gpu/internal/process.h"
#include "lockstep/mocks/gpu/internal/replace_tensors.h"

namespace lockstep::test::gpu_internal {
namespace {

constinit thread_local int unwatched_depth = 0;

/// An operator that is made of others leaves it to them, which shows whether it is only a view.
bool touches_memory(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_" || name == "aten::convolution") return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && name != "aten::is_set_to" &&
         name != "aten::is_pinned" && name != "aten::set_" && name != "aten::resize_";
}

}  // namespace

Unwatched::Unwatched() { ++unwatched_depth; }
Unwatched::~Unwatched() { --unwatched_depth; }

void HostWatch::note(const at::Tensor& tensor, Access access) {
  const bool by_host = access.stream == nullptr;
  if (by_host && !is_watched(tensor)) return;
  const Unwatched unwatched;
  std::unique_lock lock(mutex_);
  const c10::Storage& storage = tensor.storage();
  Watched& watched =
      watched_.try_emplace(storage.unsafeGetStorageImpl(), Watched{storage.getWeakStorageImpl()})
          .first->second;
  ++watched.users;
  has_work_ = true;
  switch_as_needed();
  lock.unlock();
  const auto done = c10::make_scope_exit([&] {
    lock.lock();
    --watched.users;
  });
  races_.note(watched.history, std::move(access));
}

bool HostWatch::is_watched(const at::Tensor& tensor) {
  if (!has_work_ || !tensor.defined() || !tensor.is_cpu() || !tensor.has_storage()) return false;
  const std::scoped_lock lock(mutex_);
  return watched_.contains(tensor.storage().unsafeGetStorageImpl());
}

void HostWatch::update() {
  if (!has_work_) return;
  const std::scoped_lock lock(mutex_);
  for (auto entry = watched_.begin(); entry != watched_.end();) {
    auto& [storage, history, users] = entry->second;
    const bool is_over = users == 0 && (storage.expired() || !races_.is_busy(history));
    entry = is_over ? watched_.erase(entry) : std::next(entry);
  }
  has_work_ = !watched_.empty();
  switch_as_needed();
}

void HostWatch::pause(bool paused) {
  paused_ = paused;
  switch_as_needed();
}

// A callback of the thread's own would not do: autograd drops one that a hook adds.
void HostWatch::switch_as_needed() {
  const bool on = has_work_ && !paused_;
  if (switched_on_ == on || switched_on_.exchange(on) == on) return;
  static const at::CallbackHandle handle =
      at::addGlobalCallback(at::RecordFunctionCallback(on_operator)
                                .needsInputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
  static std::mutex mutex;
  static int watchers = 0;
  const std::scoped_lock lock(mutex);
  watchers += on ? 1 : -1;
  watchers > 0 ? at::reenableCallback(handle) : at::disableCallback(handle);
}

std::unique_ptr<at::ObserverContext> HostWatch::on_operator(const at::RecordFunction& function) {
  Process* process = current_process();
  if (process == nullptr || unwatched_depth > 0) return nullptr;
  try {
    process->host_watch().check(function);
  } catch (...) {  // NOLINT(bugprone-empty-catch): LibTorch lets none pass. The next wait throws.
  }
  return nullptr;
}

void HostWatch::check(const at::RecordFunction& function) {
  const c10::ArrayRef<const c10::IValue> inputs = lockstep::internal::inputs_of(function);
  bool any_watched = false;
  bool on_gpu = false;
  for (const c10::IValue& input : inputs) {
    for_each_tensor(input, [&](const at::Tensor& tensor) {
      any_watched = any_watched || is_watched(tensor);
      on_gpu = on_gpu || tensor.is_cuda();
    });
  }
  const auto name = any_watched ? function.operator_name() : std::nullopt;
  const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!op) return;
  const c10::FunctionSchema& schema = op->schema();
  // Python's tolist() and numpy() read through a pointer, just after this.
  if (schema.name() == "aten::resolve_neg") {
    const at::Tensor& tensor = inputs[0].toTensor();
    return note(tensor, {.region = Region(tensor), .name = "tolist() or numpy()"});
  }
  if (!touches_memory(*op)) return;
  if (on_gpu && schema.name() == "aten::copy_") return;  // Its kernel knows on which stream.
  for (size_t i = 0; i < std::min(inputs.size(), schema.arguments().size()); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && !alias->isWrite()) continue;
    for_each_tensor(inputs[i], [&](const at::Tensor& tensor) {
      if (!is_watched(tensor)) return;
      note(tensor, {.region = Region(tensor), .writes = alias != nullptr, .name = schema.name()});
    });
  }
  update();
}

}  // namespace lockstep::test::gpu_internal
