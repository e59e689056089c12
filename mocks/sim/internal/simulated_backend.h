// One rank's c10d::Backend onto a simulated group.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>

#include "lockstep/mocks/sim/internal/group.h"

namespace lockstep::test::internal {

class SimulatedBackend final : public CallBackend {
 public:
  SimulatedBackend(std::shared_ptr<Group> group, int rank, std::chrono::milliseconds timeout);

  const std::string getBackendName() const override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  /// This rank's backend onto a subgroup in which it has `rank`.
  c10::intrusive_ptr<SimulatedBackend> subgroup(const std::vector<int>& ranks, int rank,
                                                Rules rules);

 private:
  WorkPtr start(Call call) override;
  /// The device on which a call runs. For a barrier, NCCL may have to guess.
  at::Device device_of(const Call& call, const Process& process) const;

  std::shared_ptr<Group> group_;
  const Process* owner_;
  std::chrono::milliseconds timeout_;
  std::optional<at::Device> last_gpu_;
  std::map<std::vector<int>, int> subgroups_made_;
};

}  // namespace lockstep::test::internal
