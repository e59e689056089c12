// Ranks that work on one batch run the same code outside units, and so must draw the same random
// numbers there: noise that goes into the first stage's input may be the last one's target.
#pragma once

#include "lockstep/framework/state/state.h"
#include "lockstep/framework/strategies/internal/mesh/mesh.h"

namespace lockstep::internal {

/// Gives all ranks that share a batch the generators of their first.
void share_generators(const Mesh& mesh, CallSite site);

/// Leaves the shared stream for a scope. It comes back one draw further, so the next is another.
class SideStreams {
 public:
  explicit SideStreams(at::Device device);
  SideStreams(const SideStreams&) = delete;
  SideStreams& operator=(const SideStreams&) = delete;
  ~SideStreams();

  /// Starts the stream of this number, which is the same on all ranks that share the first.
  void switch_to(int number) const;

 private:
  std::vector<int> gpus_;
  State shared_;
};

}  // namespace lockstep::internal
