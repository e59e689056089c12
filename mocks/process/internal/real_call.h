// Makes a Call on a real backend.
#pragma once

#include <functional>
#include <vector>

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

class RealCall {
 public:
  /// Starts it. With `as_nccl` the backend is Gloo, and what only NCCL has is made of Gloo's parts.
  RealCall(c10d::Backend& backend, Call call, bool as_nccl);

  /// Afterwards the results are in the call's outputs.
  void wait();

 private:
  void make_contiguous(Call& call);
  void imitate_nccl(Call& call, const c10d::Backend& backend);
  CallBackend::WorkPtr start(c10d::Backend& backend, Call& call);
  CallBackend::WorkPtr start_all_to_all(c10d::Backend& backend, const Call& call);

  CallBackend::WorkPtr work_;
  std::vector<std::function<void()>> afterwards_;  ///< To run last first.
};

}  // namespace lockstep::test::internal
