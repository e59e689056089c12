// A process group whose collectives all go to one backend, whatever device their tensors are on.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace lockstep::internal {

class SingleBackendGroup : public c10d::ProcessGroup {
 public:
  SingleBackendGroup(const c10::intrusive_ptr<c10d::Backend>& backend,
                     c10::intrusive_ptr<c10d::Store> store)
      : c10d::ProcessGroup(std::move(store), backend->getRank(), backend->getSize()) {
    // As NCCL, the group itself would allocate a barrier's tensor on whichever GPU is current.
    setDefaultBackend(BackendType::CUSTOM);
    setBackend(at::kCPU, BackendType::CUSTOM, backend);
    setBackend(at::kCUDA, BackendType::CUSTOM, backend);
  }

  const std::string getBackendName() const override {
    return getDefaultBackend()->getBackendName();
  }
};

}  // namespace lockstep::internal
