// A real backend behind the supervisor's gate. A call reaches Gloo only once it has met partners
// that agree with it, so a hang or a mismatch is diagnosed at once, and never left to Gloo.
#pragma once

#include "lockstep/mocks/internal/rank/recording_backend.h"
#include "lockstep/mocks/process/internal/loopback_network.h"
#include "lockstep/mocks/process/internal/nccl_over_gloo.h"
#include "lockstep/mocks/process/internal/real_call.h"
#include "lockstep/mocks/process/internal/supervised_process.h"

namespace lockstep::test::internal {

class GatedCall;

class GatedBackend final : public RecordingBackend {
 public:
  GatedBackend(SupervisedProcess& process, LoopbackNetwork& network, int id, Rules rules, int rank,
               int size, std::chrono::milliseconds timeout)
      : RecordingBackend(id, rules, rank, size, timeout), process_(process), network_(network) {}

  /// For a whole group, whose rank 0 listens on `port`.
  void connect(int port);
  Ptr subgroup(const std::vector<int>& ranks, int rank, Rules rules) override;

 private:
  /// `make` gets the name of the real backend.
  void connect_through(const std::function<ProcessGroupPtr(const std::string&)>& make);
  Rank& caller() override { return process_; }
  PostedCalls post(std::span<Described> calls, std::chrono::milliseconds timeout) override;
  std::function<void(GatedCall&)> on_gloo(Call call) const;
  void queue_on_nccl(std::span<Described> calls,
                     std::span<const std::shared_ptr<GatedCall>> posted);
  /// Otherwise Gloo carries the calls, under NCCL's rules if the job chose those.
  bool uses_real_nccl() const {
    return rules() == Rules::kNccl && process_.mode() == RunMode::kGpu;
  }

  SupervisedProcess& process_;
  LoopbackNetwork& network_;
  ProcessGroupPtr real_group_;
  c10::intrusive_ptr<c10d::Backend> real_;
  std::shared_ptr<NcclOverGloo> as_nccl_;
};

}  // namespace lockstep::test::internal
