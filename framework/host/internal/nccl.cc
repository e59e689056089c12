#include "lockstep/framework/host/internal/nccl.h"

#include "lockstep/framework/errors.h"

#ifdef USE_C10D_NCCL
#include <ATen/cuda/CUDAContextLight.h>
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
  settings->group_name = options.name;
  settings->global_ranks_in_group = options.members;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(options.store, options.rank, options.size,
                                                     settings);
}

std::string nccl_ring() {
  return c10d::dump_nccl_trace(/*includeCollectives=*/true, /*includeStackTraces=*/true,
                               /*onlyActive=*/false);
}

void free_cublas_workspaces() { at::cuda::clearCublasWorkspaces(); }

#else

bool has_nccl() { return false; }

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const BackendOptions& /*options*/) {
  throw MisconfigurationError(
      "This build of Lockstep has no NCCL. Build with --config=cuda, link Lockstep::cuda in CMake, "
      "or set backend to gloo.");
}

std::string nccl_ring() { return {}; }

void free_cublas_workspaces() {}

#endif

}  // namespace lockstep::internal
