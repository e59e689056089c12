// One rank's c10d::Backend onto a simulated group.
#pragma once

#include "lockstep/mocks/internal/judge/group.h"
#include "lockstep/mocks/internal/rank/recording_backend.h"

namespace lockstep::test::internal {

class SimulatedBackend final : public RecordingBackend {
 public:
  SimulatedBackend(std::shared_ptr<Group> group, int rank, std::chrono::milliseconds timeout)
      : RecordingBackend(group->id(), group->rules(), rank, group->size(), timeout),
        group_(std::move(group)) {}

  Ptr subgroup(const std::vector<int>& ranks, int rank, Rules rules) override {
    return c10::make_intrusive<SimulatedBackend>(group_->subgroup(ranks, rank, rules), rank,
                                                 timeout());
  }

 private:
  Rank& caller() override;
  PostedCalls post(std::span<Described> calls, std::chrono::milliseconds timeout) override;

  std::shared_ptr<Group> group_;
  const Rank* owner_ = &Rank::current();
};

}  // namespace lockstep::test::internal
