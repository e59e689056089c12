// A real backend behind the supervisor's gate. A call reaches Gloo only once it has met partners
// that agree with it, so a hang or a mismatch is diagnosed at once, and never left to Gloo.
#pragma once

#include "lockstep/mocks/internal/rank/recording_backend.h"
#include "lockstep/mocks/process/internal/nccl_over_gloo.h"
#include "lockstep/mocks/process/internal/real_call.h"
#include "lockstep/mocks/process/internal/supervised_process.h"

namespace lockstep::test::internal {

/// The ranks have all arrived by the time they connect, and the supervisor keeps the job's
/// timeouts.
inline constexpr std::chrono::minutes kRealTimeout(30);

class GatedCall;

class GatedBackend final : public RecordingBackend {
 public:
  GatedBackend(SupervisedProcess& process, int id, Rules rules, int rank, int size,
               std::chrono::milliseconds timeout)
      : RecordingBackend(id, rules, rank, size, timeout), process_(process) {}

  void connect(const c10::intrusive_ptr<c10d::Store>& store);
  Ptr subgroup(const std::vector<int>& ranks, int rank, Rules rules) override;

 private:
  Rank& caller() override { return process_; }
  PostedCalls post(std::span<Described> calls, std::chrono::milliseconds timeout) override;
  std::function<void(GatedCall&)> on_gloo(Call call) const;
  void queue_on_nccl(std::span<Described> calls,
                     std::span<const std::shared_ptr<GatedCall>> posted);
  /// Otherwise Gloo carries the calls, under NCCL's rules if the job chose those.
  bool uses_real_nccl() const {
    return rules() == Rules::kNccl && process_.mode() == RunMode::kGpu;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  SupervisedProcess& process_;
  c10::intrusive_ptr<c10d::Backend> real_;
  std::shared_ptr<NcclOverGloo> as_nccl_;
};

}  // namespace lockstep::test::internal
