// Says, for each parameter of a rank, what other ranks must share with it to hold a replica.
#pragma once

#include "lockstep/framework/host/observer.h"
#include "lockstep/mocks/internal/checks/loop_watch.h"
#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/internal/checks/tensor_digest.h"

namespace lockstep::test::internal {

/// Every rank of its group holds all of them.
ParameterLayout layout_of_replica(const Parameters& parameters);

/// After the first step of a hand-written loop, in which a reduction has run or not.
ParameterLayout infer_layout(const Parameters& parameters, const LoopWatch& loop, bool reduced);

/// What a hand-written loop says about its replicas. The notes must outlive it.
class Told {
 public:
  /// Throws MisconfigurationError for a rank that does not exist.
  Told(const StepNotes& notes, int rank, int world_size);

  bool is_empty() const { return notes_.replicas.empty() && notes_.slices.empty(); }
  /// The ranks among which there may be replicas.
  Replicas compared() const;
  /// It stays the same for as long as the layout does.
  uint64_t digest_with(const Parameters& parameters) const;
  /// Throws MisconfigurationError for a slice that names no parameter.
  ParameterLayout layout_of(const Parameters& parameters) const;

 private:
  const StepNotes& notes_;
  int world_size_;
  std::vector<int> replicas_;  ///< Sorted, with this rank.
};

}  // namespace lockstep::test::internal
