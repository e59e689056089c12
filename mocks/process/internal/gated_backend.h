// A real backend behind the supervisor's gate. A call reaches Gloo only once it has met partners
// that agree with it, so a hang or a mismatch is diagnosed at once, and never left to Gloo.
#pragma once

#include <chrono>

#include "lockstep/mocks/process/internal/uplink.h"
#include "lockstep/mocks/sim/internal/recording_backend.h"

namespace lockstep::test::internal {

class GatedBackend final : public RecordingBackend {
 public:
  GatedBackend(Uplink& uplink, int id, Rules rules, int rank, int size,
               std::chrono::milliseconds timeout)
      : RecordingBackend(id, rules, rank, size, timeout), uplink_(uplink) {}

  /// Otherwise Gloo carries the calls, under NCCL's rules if the job chose those.
  bool uses_real_nccl() const { return rules() == Rules::kNccl && uplink_.mode() == RunMode::kGpu; }

  /// Waits for the other members where the supervisor can see it, as connecting would unseen.
  void meet();
  void connect(c10::intrusive_ptr<c10d::Backend> real) { real_ = std::move(real); }

 private:
  WorkPtr start(Call call) override;

  Uplink& uplink_;
  c10::intrusive_ptr<c10d::Backend> real_;
};

}  // namespace lockstep::test::internal
