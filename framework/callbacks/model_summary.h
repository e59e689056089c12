// Prints a table of the module's layers and their sizes, on rank 0, as fitting starts.
#pragma once

#include <torch/nn/module.h>

#include "lockstep/framework/callbacks/callback.h"

namespace lockstep {

/// Lists submodules down to `max_depth` levels. Tied parameters count once.
std::string summarize(const torch::nn::Module& module, int max_depth = 1);

class ModelSummary : public Callback {
 public:
  explicit ModelSummary(int max_depth = 1) : max_depth_(max_depth) {}
  void on_fit_start() override;

 private:
  int max_depth_;
};

}  // namespace lockstep
