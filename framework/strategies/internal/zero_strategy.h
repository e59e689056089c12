// "zero", "deepspeed" and "ddp_sharded": data-parallel training in which each rank steps a slice of
// every parameter.
//
//   Stage 1   Gradients accumulate whole, and are scattered once per optimizer step.
//   Stage 2   They are scattered a bucket at a time, as each backward pass produces them.
//   Stage 3   The layers of Sequentials are sharded too. Other parameters stay whole.
#pragma once

#include <deque>
#include <optional>

#include "lockstep/framework/strategies/internal/gathered_layers.h"
#include "lockstep/framework/strategies/internal/placeholder_watch.h"
#include "lockstep/framework/strategies/internal/sharded_optimizers.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

class ZeroStrategy : public Strategy {
 public:
  using Strategy::Strategy;

  void place(Module& module) override;
  void wrap(const Optimizers& optimizers, CallSite site) override;
  void release(bool failed) override;

  void begin_step(CallSite site) override { share_buffers(site); }
  at::Tensor training_step(const Batch& batch, int64_t index) override;
  void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) override;
  void shadow_batch(bool reduce, CallSite site) override;
  std::vector<at::Tensor> parameters_with_gradients_elsewhere() override;
  at::Tensor gradient_norm(const torch::optim::Optimizer& optimizer) override;
  void optimizer_step(torch::optim::Optimizer& optimizer) override;

  void begin_evaluation() override;
  Batch evaluation_step(const Step& step, const Batch& batch) override;
  void end_evaluation() override;

  State weights() override;
  void load_weights(const State& weights) override;
  State optimizer_state(const torch::optim::Optimizer& optimizer) override {
    return optimizers_->whole_state(optimizer);
  }
  void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state) override {
    optimizers_->load_whole_state(optimizer, state);
  }

 private:
  using Member = ShardedParameters::Member;

  bool may_be_unused() const {
    return options().find_unused_parameters || options().join_uneven_inputs;
  }
  std::vector<Member*> members();
  void make_buckets();
  void on_gradient(Member& member);
  void check_all_used();
  void finish_backward(bool reduce);
  void reduce_late_gradients();

  int stage_ = 0;
  std::deque<ShardedParameters>
      buckets_;  ///< Of whole parameters, in the order of their reduction.
  size_t next_bucket_ = 0;
  bool in_backward_ = false;
  std::optional<GatheredLayers> layers_;
  std::optional<PlaceholderWatch> watch_;  ///< Of the layers' parameters.
  Originals originals_;
  std::optional<ShardedOptimizers> optimizers_;
  CallSite site_;
};

}  // namespace lockstep::internal
