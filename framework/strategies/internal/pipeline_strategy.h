// "pipeline": the layers of a Sequential are divided among consecutive ranks. If there are more
// ranks than stages, several such pipelines train data-parallel.
//
// Every stage runs the module's step on the same batch. The Sequential's forward pass sends
// microbatches down the stages and gives all of them the last one's output, so each computes the
// same loss and logs the same values. The backward pass then sends gradients up again.
#pragma once

#include <optional>

#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/module/internal/layer_runner.h"
#include "lockstep/framework/strategies/distributed_data_parallel.h"
#include "lockstep/framework/strategies/internal/pipe.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/placeholder_watch.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

/// As equal as can be, with the longer stages first.
std::vector<int64_t> even_balance(int64_t layers, int64_t stages);

class PipelineStrategy : public Strategy, private LayerRunner {
 public:
  using Strategy::Strategy;

  void check(const Plan& plan) const override;
  void connect(const Plan& plan) override;
  const Communicator& data_communicator() const override { return pipelines_; }

  void place(Module& module) override;
  void wrap(const Optimizers& optimizers, CallSite site) override;
  void release(bool failed) override;

  void begin_step(CallSite site) override;
  at::Tensor training_step(const Batch& batch, int64_t index) override;
  void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) override;
  void shadow_batch(bool reduce, CallSite site) override;
  std::vector<at::Tensor> parameters_with_gradients_elsewhere() override;
  at::Tensor gradient_norm(const torch::optim::Optimizer& optimizer) override;
  void optimizer_step(torch::optim::Optimizer& optimizer) override;
  void begin_evaluation() override;
  Batch evaluation_step(const Step& step, const Batch& batch) override;

  State weights() override;
  void load_weights(const State& weights) override;
  State optimizer_state(const torch::optim::Optimizer& optimizer) override;
  void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state) override;

 private:
  /// One call of the Sequential, on this stage.
  struct Pass {
    std::vector<at::Tensor> inputs;  ///< By microbatch.
    std::vector<at::Tensor> outputs;
    at::Tensor result;  ///< A leaf, in which the loss's gradient collects.
  };

  int stage_count(const Plan& plan) const;
  int stage() const { return pipe_.stages().rank(); }
  int last_stage() const { return pipe_.stages().world_size() - 1; }
  bool holds(const at::Tensor& tensor) const;
  void refuse_ties_across_stages(const SharedMemory& shared) const;
  void assign_layers(Module& module);
  std::vector<int> gpus() const;
  void share_generators(CallSite site) const;
  at::Tensor run(Sequential& net, at::Tensor input) override;
  void run_backward(const Pass& pass, bool retain_graph);

  Pipe pipe_;
  Communicator pipelines_;  ///< This stage of every pipeline.
  Sequential* net_ = nullptr;
  size_t first_layer_ = 0;
  size_t end_layer_ = 0;
  std::map<const void*, int> stage_of_;  ///< By parameter or buffer of a layer.
  std::optional<SharedMemory> shared_;
  std::optional<PlaceholderWatch> watch_;
  Originals originals_;
  std::shared_ptr<torch::nn::Module> own_layers_;
  std::optional<DistributedDataParallel> ddp_;
  std::vector<Pass> passes_;
  CallSite site_;
};

}  // namespace lockstep::internal
