// The module and the callbacks, in the order in which they get each hook.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <vector>

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/framework/internal/overrides.h"
#include "lockstep/framework/module/internal/attachment.h"
#include "lockstep/framework/module/module.h"

namespace lockstep::internal {

class Listeners {
 public:
  /// `callbacks` are in their turns.
  Listeners(const std::vector<CallbackPtr>& callbacks, Module& module) : module_(&module) {
    for (const CallbackPtr& callback : callbacks) all_.push_back(callback.get());
    const auto before =
        std::ranges::count(callbacks, Callback::Turn::kBeforeModule, &Callback::turn);
    all_.insert(all_.begin() + before, &module);
  }

  /// Their job() is this one while the result lives.
  std::deque<Attachment> attach(Job& job) const {
    std::deque<Attachment> attachments;
    for (Hooks* each : all_) attachments.emplace_back(*each, job);
    return attachments;
  }

  template <typename Hook, typename... Arguments>
  void notify(Hook hook, Arguments&&... arguments) const {
    for (Hooks* each : all_) (each->*hook)(arguments...);
  }

  /// The same, with `between` after the module's turn.
  void notify_around(void (Hooks::*hook)(), const std::function<void()>& between) const {
    for (Hooks* each : all_) {
      (each->*hook)();
      if (each == module_) between();
    }
  }

  template <typename Hook>
  bool any_overrides(Hook hook) const {
    const Hooks plain;
    return std::ranges::any_of(all_, [&](Hooks* each) { return overrides(*each, plain, hook); });
  }

 private:
  Hooks* module_;
  std::vector<Hooks*> all_;
};

}  // namespace lockstep::internal
