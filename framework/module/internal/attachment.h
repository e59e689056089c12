// How the Trainer lends its job to a module or a callback.
#pragma once

#include <utility>

#include "lockstep/framework/module/hooks.h"

namespace lockstep::internal {

/// Gives a module or a callback its job for a scope.
class Attachment {
 public:
  Attachment(Hooks& hooks, Job& job) : hooks_(hooks), previous_(std::exchange(hooks.job_, &job)) {}
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() { hooks_.job_ = previous_; }

 private:
  Hooks& hooks_;
  Job* previous_;
};

}  // namespace lockstep::internal
