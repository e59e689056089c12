#include "lockstep/framework/host/internal/nccl.h"

#include "lockstep/framework/errors.h"

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/cuda.h>
#endif

namespace lockstep::internal {

#ifdef USE_C10D_NCCL

bool has_nccl() { return true; }

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const BackendOptions& options) {
  if (torch::cuda::device_count() == 0) {
    throw MisconfigurationError("NCCL needs a GPU, but this process sees none. Use gloo.");
  }
  const auto settings = c10d::ProcessGroupNCCL::Options::create();
  settings->timeout = options.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(options.store, options.rank, options.size,
                                                     settings);
}

#else

bool has_nccl() { return false; }

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const BackendOptions& /*options*/) {
  throw MisconfigurationError(
      "This build of Lockstep has no NCCL. Build with --config=cuda, link Lockstep::cuda in CMake, "
      "or set backend to gloo.");
}

#endif

}  // namespace lockstep::internal
