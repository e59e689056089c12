// The schedule of strategy=pipeline, under which every stage runs the whole step, once. A
// Sequential's forward pass sends microbatches down the stages and gives all of them the last one's
// output, so each computes the same loss. The backward pass then sends gradients up again.
#pragma once

#include "lockstep/framework/strategies/internal/mesh/pipe.h"

namespace lockstep::internal {

/// The one that holds all the module's parameters. Throws MisconfigurationError if none does.
std::pair<std::string, torch::nn::Module*> only_sequential_of(torch::nn::Module& module);

class SequentialPipeline {
 public:
  SequentialPipeline(const Mesh& mesh, int64_t microbatches)
      : mesh_(mesh), pipe_(mesh), microbatches_(microbatches) {}

  void set_site(CallSite site) { pipe_.site = site; }
  /// For the Sequential's own forward.
  void run_whole(UnitCall& call);
  /// For a layer of another stage: it hands on its input.
  static void skip(UnitCall& call);

  void forget_passes() { passes_.clear(); }
  /// After the backward pass of the loss.
  void backward(bool retain_graph) const;

 private:
  /// One call of the Sequential, on this stage.
  struct Pass {
    std::vector<at::Tensor> inputs;  ///< By microbatch.
    std::vector<at::Tensor> outputs;
    at::Tensor result;  ///< A leaf, in which the loss's gradient collects.
  };

  void backward(const Pass& pass, bool retain_graph) const;

  const Mesh& mesh_;
  Pipe pipe_;
  int64_t microbatches_;
  std::vector<Pass> passes_;
};

}  // namespace lockstep::internal
