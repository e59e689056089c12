// Gives a call the result that NCCL would, with Gloo carrying the data.
#pragma once

#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::internal {

class NcclOverGloo {
 public:
  explicit NcclOverGloo(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  /// Returns once the results are in the call's outputs, so all ranks must run theirs in one order.
  void run(Call call);

 private:
  void on_gloo(Call call);
  void run_rank_by_rank(const Call& call);
  void reduce_here(const Call& call);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  Call sent_to_self_{};
};

}  // namespace lockstep::test::internal
