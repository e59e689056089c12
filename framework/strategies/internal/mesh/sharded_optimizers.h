// Points optimizers at this rank's slices of their parameters, and translates their state between
// slices and whole tensors. That is right for LibTorch's own, which treat elements alike. A class
// that is derived from one of them may not, and is given whole tensors whenever it steps.
#pragma once

#include <map>

#include "lockstep/framework/strategies/internal/mesh/weight_store.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

/// It outlives the store, so that optimizers can be saved after a fit.
class ShardedOptimizers {
 public:
  /// Throws MisconfigurationError for an optimizer that the store's parts would make wrong.
  static void check(const Optimizers& optimizers, const WeightStore& store, const Mesh& mesh,
                    bool narrow);
  ShardedOptimizers(const Optimizers& optimizers, const WeightStore& store, const Mesh& mesh);

  /// Those whose state is of whole tensors, and stays with them after release().
  Optimizers unsharded() const;

  /// Every rank must call it.
  void step(torch::optim::Optimizer& optimizer) const;

  /// Gives the optimizers their parameters back. Their state stays here, on the CPU, for saving.
  void release();

  /// Every rank must call it.
  State whole_state(const torch::optim::Optimizer& optimizer) const;
  void load_whole_state(torch::optim::Optimizer& optimizer, const State& state) const;
  HeldState held_state(const torch::optim::Optimizer& optimizer) const;
  void load_held_state(torch::optim::Optimizer& optimizer, const State& state) const;

 private:
  enum class Steps {
    kParameters,  ///< The module's own, as they are.
    kSlices,
    kGathered,
  };
  struct Entry {
    OptimizerPtr optimizer;
    Steps steps = Steps::kSlices;
    std::vector<at::Tensor> parameters;
    std::vector<Part> slices;
    std::vector<Part> parts;  ///< Of its state.
    std::vector<bool> here;
    std::optional<State> parked;
  };

  void step_gathered(const Entry& entry) const;

  const Mesh& mesh_;
  bool released_ = false;
  std::map<const torch::optim::Optimizer*, Entry> entries_;
};

}  // namespace lockstep::internal
