// Makes LibTorch's NCCL backend. Only nccl.cc sees CUDA's headers, and only under --config=cuda.
#pragma once

#include "lockstep/framework/host/internal/gloo.h"

namespace lockstep::internal {

bool has_nccl();

/// It takes no interface from `options`: NCCL reads NCCL_SOCKET_IFNAME itself. Throws
/// MisconfigurationError in a build without NCCL.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const BackendOptions& options);

}  // namespace lockstep::internal
