// Decides who meets whom, which calls match, and what is to blame for how a job ended. It is told
// what processes do and answers at once, so it knows no thread, process, clock or tensor.
#pragma once

#include "lockstep/mocks/internal/checks/checks.h"
#include "lockstep/mocks/internal/judge/group.h"
#include "lockstep/mocks/internal/judge/launch_order.h"
#include "lockstep/mocks/internal/judge/rendezvous.h"
#include "lockstep/mocks/report/internal/diagnosis.h"

namespace lockstep::test::internal {

/// For one attempt of a job. The records that it is shown must outlive it.
class Judge {
 public:
  Judge(const Cluster& cluster, const Launch& launch) : rendezvous(*this, cluster, launch) {}
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;

  std::shared_ptr<Group> make_group(Rules rules, std::vector<ProcessRecord*> members) {
    return groups_.emplace_back(
        std::make_shared<Group>(*this, groups_made(), rules, std::move(members)));
  }
  int groups_made() const { return static_cast<int>(groups_.size()); }

  /// Whatever is blamed first is the root cause.
  void blame(const ProcessRecord& failed);
  void blame(Mismatch mismatch);
  void blame(Crossing crossing);
  /// For a failure that the job has handled.
  void withdraw_blame() { first_failure_ = nullptr; }
  const ProcessRecord* first_failure() const { return first_failure_; }
  /// Whether some calls can never meet, whatever else happens.
  bool has_conflict() const { return mismatch_ || crossing_; }

  /// On a job in which none of `ranks` can go on.
  Failure verdict(const Records& ranks, bool timed_out) const;

  Rendezvous rendezvous;
  LaunchOrder launch_order;
  Checks checks;

 private:
  std::vector<std::shared_ptr<Group>> groups_;
  const ProcessRecord* first_failure_ = nullptr;
  std::optional<Mismatch> mismatch_;
  std::optional<Crossing> crossing_;
};

}  // namespace lockstep::test::internal
