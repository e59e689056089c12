// The checks that compare ranks, for one attempt of a job. They look for what goes wrong silently.
#pragma once

#include "lockstep/mocks/internal/checks/draw_check.h"
#include "lockstep/mocks/internal/checks/non_finite_check.h"
#include "lockstep/mocks/internal/checks/replica_check.h"
#include "lockstep/mocks/internal/checks/sample_check.h"
#include "lockstep/mocks/internal/checks/split_check.h"

namespace lockstep::test::internal {

class Checks {
 public:
  void add(int rank, const Observation& observation) {
    if (observation.step) {
      replicas_.add(rank, *observation.step);
      draws_.add(rank, *observation.step);
    }
    if (observation.non_finite) non_finite_.add(rank, *observation.non_finite);
    if (!observation.pass) return;
    samples_.add(rank, *observation.pass, replicas_);
    split_.add(rank, *observation.pass);
  }

  /// For a job whose replicas are meant to drift apart between its own synchronizations.
  void excuse_divergence() { excused_ = true; }
  std::optional<std::string> divergence() const {
    return excused_ ? std::nullopt : replicas_.divergence();
  }

  std::vector<Finding> findings() const {
    std::vector<Finding> all = samples_.findings();
    for (const auto& finding :
         {non_finite_.finding(), split_.finding(), draws_.finding(replicas_)}) {
      if (finding) all.push_back(*finding);
    }
    return all;
  }

 private:
  ReplicaCheck replicas_;
  NonFiniteCheck non_finite_;
  SampleCheck samples_;
  SplitCheck split_;
  DrawCheck draws_;
  bool excused_ = false;
};

}  // namespace lockstep::test::internal
