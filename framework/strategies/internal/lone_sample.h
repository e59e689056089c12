// Lets synced batch norm train on a rank whose batch is one sample. torch::nn refuses a single
// value per channel before it calls the operator, where the other ranks' values would come in. It
// does not in evaluation mode, so the layers are put in that, and the operator is told the truth.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/internal/inherited.h"

namespace lockstep::internal {

class ScopedLoneSample {
 public:
  explicit ScopedLoneSample(const torch::nn::Module& module);
  ScopedLoneSample(const ScopedLoneSample&) = delete;
  ScopedLoneSample& operator=(const ScopedLoneSample&) = delete;
  ~ScopedLoneSample();

  /// For a batch norm on this thread that claims to evaluate. If it is really training, counts the
  /// batch and returns its momentum.
  static std::optional<double> begin_training_pass(const at::Tensor& running_mean);

 private:
  struct Layer;

  template <typename Norm>
  void disguise_if(const std::shared_ptr<torch::nn::Module>& module);

  std::vector<std::shared_ptr<Layer>> layers_;
  Inherited<const ScopedLoneSample> scope_{*this};
};

}  // namespace lockstep::internal
