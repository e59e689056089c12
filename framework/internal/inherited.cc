#include "lockstep/framework/internal/inherited.h"

#include <atomic>
#include <optional>

#include <c10/util/ThreadLocalDebugInfo.h>

namespace lockstep::internal {

// LibTorch hands its debug info to whichever thread works for this one. It has a fixed list of
// kinds, and uses none of this kind itself.
struct InheritedScope::Link final : c10::DebugInfoBase {
  static const Link* innermost() {
    return dynamic_cast<const Link*>(
        c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
  }

  const Link* outer = innermost();  ///< LibTorch keeps it for as long as this one.
  const void* key = nullptr;
  /// Null once the scope has ended, which work that it has started may outlive.
  std::atomic<const void*> value = nullptr;
  std::optional<c10::DebugInfoGuard> guard;
};

InheritedScope::InheritedScope(const void* key, const void* value)
    : link_(std::make_shared<Link>()) {
  link_->key = key;
  link_->value = value;
  link_->guard.emplace(c10::DebugInfoKind::PRODUCER_INFO, link_);
}

InheritedScope::~InheritedScope() {
  link_->value = nullptr;
  link_->guard.reset();
}

const void* InheritedScope::find(const void* key) {
  for (const Link* link = Link::innermost(); link != nullptr; link = link->outer) {
    if (link->key != key) continue;
    if (const void* value = link->value) return value;
  }
  return nullptr;
}

}  // namespace lockstep::internal
