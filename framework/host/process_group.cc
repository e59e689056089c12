#include "lockstep/framework/host/process_group.h"

#include "lockstep/framework/host/internal/single_backend_group.h"

namespace lockstep {

ProcessGroupPtr make_process_group(const c10::intrusive_ptr<c10d::Backend>& backend,
                                   c10::intrusive_ptr<c10d::Store> store) {
  return c10::make_intrusive<internal::SingleBackendGroup>(backend, std::move(store));
}

}  // namespace lockstep
