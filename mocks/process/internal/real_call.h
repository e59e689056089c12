// Makes a Call on a real backend.
#pragma once

#include <functional>
#include <vector>

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

class RealCall {
 public:
  /// Starts it.
  RealCall(c10d::Backend& backend, Call call);

  /// For a call in a batch, where only the closing Work counts.
  void end_with(CallBackend::WorkPtr closing) { work_ = std::move(closing); }
  /// Afterwards the results are in the call's outputs.
  void wait();

 private:
  void make_contiguous(Call& call);
  CallBackend::WorkPtr start(c10d::Backend& backend, Call& call);
  CallBackend::WorkPtr start_all_to_all(c10d::Backend& backend, const Call& call);

  CallBackend::WorkPtr work_;
  std::vector<std::function<void()>> afterwards_;  ///< To run last first.
};

}  // namespace lockstep::test::internal
