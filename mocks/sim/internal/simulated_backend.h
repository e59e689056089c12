// One rank's c10d::Backend onto a simulated group.
#pragma once

#include <chrono>
#include <map>
#include <memory>

#include "lockstep/mocks/sim/internal/recording_backend.h"

namespace lockstep::test::internal {

class SimulatedBackend final : public RecordingBackend {
 public:
  SimulatedBackend(std::shared_ptr<Group> group, int rank, std::chrono::milliseconds timeout);

  /// This rank's backend onto a subgroup in which it has `rank`.
  c10::intrusive_ptr<SimulatedBackend> subgroup(const std::vector<int>& ranks, int rank,
                                                Rules rules);

 private:
  WorkPtr start(Call call) override;

  std::shared_ptr<Group> group_;
  const Process* owner_;
  std::map<std::vector<int>, int> subgroups_made_;
};

}  // namespace lockstep::test::internal
