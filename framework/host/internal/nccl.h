// What needs LibTorch's CUDA part. Only nccl.cc sees CUDA's headers, and only under --config=cuda.
#pragma once

#include "lockstep/framework/host/internal/gloo.h"

namespace lockstep::internal {

bool has_nccl();

/// It takes no interface from `options`: NCCL reads NCCL_SOCKET_IFNAME itself. Throws
/// MisconfigurationError in a build without NCCL.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const BackendOptions& options);

/// The Flight Recorder's dump of NCCL's calls.
std::string nccl_ring();

/// cuBLAS keeps a workspace for each thread that has used it, which counts as allocated memory.
/// It makes them again when it needs them. No other thread may be using it.
void free_cublas_workspaces();

}  // namespace lockstep::internal
