// Builds a model that no process could hold. Its matrices have shapes but no memory, and remember
// how they were initialized. A mesh then makes only each rank's own part.
//
//   auto model = lockstep::without_storage([&] { return std::make_shared<Llama>(config); });
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace lockstep {

/// While it lives, this thread's new floating-point tensors of two or more dimensions on the CPU
/// have no storage. They stay so through normal_, uniform_, fills, changes of dtype, and
/// element-wise arithmetic with numbers. Any other use gives that tensor its values.
///
/// The values follow from the seed, and are the same however the tensor is divided. They are not
/// those that the same code draws outside this scope.
class ScopedWithoutStorage {
 public:
  ScopedWithoutStorage();

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
};

/// Returns what `build` does.
template <typename Build>
auto without_storage(const Build& build) {
  const ScopedWithoutStorage scope;
  return build();
}

}  // namespace lockstep
