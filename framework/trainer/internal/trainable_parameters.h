// Refuses a change of requires_grad during `fit` that the strategy would silently ignore. Buckets,
// shards and replicas are made once, from the parameters that are trainable at the start.
#pragma once

#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {

class TrainableParameters {
 public:
  /// With `may_be_unused`, one that is trainable now may be frozen and thawed at will.
  TrainableParameters(const torch::nn::Module& module, bool may_be_unused) {
    for (const auto& parameter : module.named_parameters()) {
      if (parameter->requires_grad() && may_be_unused) continue;
      entries_.push_back({parameter.key(), *parameter, parameter->requires_grad()});
    }
  }

  void check() const {
    for (const auto& [name, parameter, trainable] : entries_) {
      if (parameter.requires_grad() == trainable) continue;
      throw MisconfigurationError(
          name + (trainable ? " was frozen" : " was thawed") +
          " during fit, which this strategy cannot follow. Start with it trainable, set "
          "find_unused_parameters, and freeze it no earlier than in on_train_start.");
    }
  }

 private:
  struct Entry {
    std::string name;
    at::Tensor parameter;
    bool trainable = false;
  };

  std::vector<Entry> entries_;
};

}  // namespace lockstep::internal
