// The ranks as a grid of replicate x shard x tensor x pipeline, and the groups along its
// dimensions.
#pragma once

#include <map>
#include <vector>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/plan/plan.h"
#include "lockstep/framework/strategies/strategy_options.h"

namespace lockstep::internal {

struct MeshSizes {
  int replicate = 1;
  int shard = 1;
  int tensor = 1;
  int pipeline = 1;
  /// Otherwise they are furthest apart, since they exchange the least.
  bool stages_are_neighbours = false;
};

/// Of "mesh", of ZeRO under any of its names, or of "pipeline". Throws MisconfigurationError unless
/// they make up the world.
MeshSizes mesh_sizes(const StrategyKind& kind, const StrategyOptions& options, int world_size);

class Mesh {
 public:
  Mesh() = default;
  /// Every rank must call it.
  Mesh(const MeshSizes& sizes, Communicator all);

  int stage() const { return stages.rank(); }
  int last_stage() const { return stages.world_size() - 1; }
  /// This rank's place on some of the stages, in ascending order. They must all ask.
  const Communicator& on_stages(const std::vector<int>& some);

  Communicator world;
  Communicator tensor;
  Communicator shards;
  Communicator replicas;
  Communicator data;  ///< Shards and replicas together.
  Communicator stages;
  // The same ranks over Gloo, for what the host must read without waiting for its GPU.
  Communicator tensor_hosts;
  Communicator stage_hosts;

 private:
  Communicator group(std::vector<int> ranks, bool of_hosts = false) const;

  std::vector<int> ranks_of_stages_;
  std::map<std::vector<int>, Communicator> on_stages_;
};

}  // namespace lockstep::internal
