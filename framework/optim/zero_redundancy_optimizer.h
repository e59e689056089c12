// Divides any optimizer's state among ranks that hold the same parameters and gradients.
//
//   lockstep::Optimizers configure_optimizers() override {
//     return lockstep::ZeroRedundancyOptimizer(
//         std::make_shared<torch::optim::Adam>(parameters()), job().communicator());
//   }
#pragma once

#include <map>

#include <torch/optim/optimizer.h>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/optim/scheduler.h"

namespace lockstep {

/// Each parameter has one owner, which steps it and then broadcasts it, so the optimizer may treat
/// a parameter as a whole but may not combine several. Give schedulers this one, not the wrapped
/// one.
class ZeroRedundancyOptimizer : public torch::optim::Optimizer {
 public:
  ZeroRedundancyOptimizer(OptimizerPtr optimizer, Communicator ranks);

  /// Every rank must call it.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Parameters are numbered through all groups, from 0.
  bool owns(int64_t parameter) const;
  /// The wrapped optimizer, with this one's options and the state of this rank's parameters.
  torch::optim::Optimizer& local() const;

  /// On rank 0, the state that the wrapped optimizer would have on its own. Every rank must call
  /// it.
  State state_dict(CallSite site = std::source_location::current()) const;
  /// Takes such a state, from any number of ranks. Starts no collective.
  void load_state_dict(const State& state);

  /// These throw Error, since they would save one rank's part as if it were the whole.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  int owner_of(const at::Tensor& parameter) const;

  OptimizerPtr optimizer_;
  Communicator ranks_;
  std::map<const void*, int> owners_;  ///< By parameter.
};

}  // namespace lockstep
