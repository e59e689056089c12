// Points optimizers at this rank's slices of their parameters, and translates their state between
// slices and whole tensors. That is right for LibTorch's own, which treat elements alike. A class
// that is derived from one of them may not, and is given whole tensors whenever it steps.
#pragma once

#include <map>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/optim/optimizers.h"

namespace lockstep::internal {

class ShardedOptimizers {
 public:
  /// By parameter.
  using Shards = std::map<const void*, at::Tensor>;

  /// Throws MisconfigurationError, before changing any, for an optimizer of any other kind.
  ShardedOptimizers(const Optimizers& optimizers, const Shards& shards, Communicator ranks);

  /// Those whose state is whole, and stays with them after release().
  Optimizers unsharded() const;

  /// Every rank must call it.
  void step(torch::optim::Optimizer& optimizer) const;

  /// Gives the optimizers their parameters back. Their state stays here, on the CPU, for saving.
  void release();

  /// Every rank must call it.
  State whole_state(const torch::optim::Optimizer& optimizer) const;
  void load_whole_state(torch::optim::Optimizer& optimizer, const State& state) const;

 private:
  struct Entry {
    OptimizerPtr optimizer;
    std::vector<at::Tensor> parameters;
    bool steps_whole = false;
    std::optional<State> parked;
  };

  Communicator ranks_;
  bool released_ = false;
  std::map<const torch::optim::Optimizer*, Entry> entries_;
};

}  // namespace lockstep::internal
