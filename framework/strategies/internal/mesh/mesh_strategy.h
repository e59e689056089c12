// "mesh", and the points of it that have names of their own: ZeRO only shards, and "pipeline" has
// stages and replicas.
#pragma once

#include <optional>

#include "lockstep/framework/strategies/internal/block_reuse.h"
#include "lockstep/framework/strategies/internal/mesh/gathered_units.h"
#include "lockstep/framework/strategies/internal/mesh/interleaved_pipeline.h"
#include "lockstep/framework/strategies/internal/mesh/placeholder_watch.h"
#include "lockstep/framework/strategies/internal/mesh/sequential_pipeline.h"
#include "lockstep/framework/strategies/internal/mesh/sharded_optimizers.h"

namespace lockstep::internal {

class MeshStrategy : public InterleavingStrategy {
 public:
  using InterleavingStrategy::InterleavingStrategy;

  void check(const Plan& plan) const override;
  void connect(const Plan& plan) override;
  const Communicator& data_communicator() const override { return mesh_.data; }
  Replicas replicas() const override;

  void place(Module& module) override;
  void wrap(const Optimizers& optimizers, CallSite site) override;
  void release(bool failed) override;

  void begin_step(CallSite site) override;
  at::Tensor training_step(const Batch& batch, int64_t index) override;
  void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site) override;
  bool interleaves() const override { return placed_ && placed_->interleaved; }
  Loss interleaved_step(const Batch& batch, int64_t index, const Interleaving& loop) override;
  void shadow_batch(bool reduce, CallSite site) override;
  std::vector<at::Tensor> parameters_with_gradients_elsewhere() override;
  at::Tensor gradient_norm(const torch::optim::Optimizer& optimizer) override;
  void optimizer_step(torch::optim::Optimizer& optimizer) override;

  void begin_evaluation() override;
  Batch evaluation_step(const Step& step, const Batch& batch) override;
  void end_evaluation() override;

  State weights() override { return placed_->store.whole_weights(); }
  void load_weights(const State& weights) override;
  State optimizer_state(const torch::optim::Optimizer& optimizer) override {
    return optimizers_->whole_state(optimizer);
  }
  void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state) override {
    optimizers_->load_whole_state(optimizer, state);
  }
  std::vector<HeldTensor> held_weights() override { return placed_->store.held_weights(); }
  void weights_changed() override;
  HeldState held_state(const torch::optim::Optimizer& optimizer) override {
    return optimizers_->held_state(optimizer);
  }
  void load_held_state(torch::optim::Optimizer& optimizer, const State& state) override {
    optimizers_->load_held_state(optimizer, state);
  }

 private:
  /// What lasts from place() to release().
  struct Placed {
    Placed(Module& module, PlacedTensors tensors, Mesh& mesh, const StoreOptions& options)
        : layers(module.modules(/*include_self=*/false)),
          store(module, std::move(tensors), mesh, options) {}
    Placed(const Placed&) = delete;
    Placed& operator=(const Placed&) = delete;
    ~Placed();

    /// Keeps the slots alive. If the final gather fails, the module may go before the strategy.
    std::vector<std::shared_ptr<torch::nn::Module>> layers;
    std::optional<ScopedBlockReuse> reuse;
    WeightStore store;
    std::vector<UnitSlot*> slots;
    std::shared_ptr<TensorRanks> tensor_ranks;
    std::vector<std::string> split_names;
    std::optional<PlaceholderWatch> watch;
    std::optional<GradientFlow> flow;
    std::optional<GatheredUnits> gathered;
    std::optional<InterleavedPipeline> interleaved;
    std::optional<SequentialPipeline> sequential;
    std::set<const void*> copies;  ///< Held parts of which another rank is the first.
  };

  bool is_mesh() const { return kind().name == "mesh"; }
  bool is_pipeline() const { return kind().replication == Replication::kPipeline; }
  bool may_be_uneven() const;
  int64_t microbatches() const { return options().microbatches.value_or(1); }
  void attach_units(const std::vector<FoundUnit>& units, const std::vector<int>& stages);
  void attach_split_layers();
  void watch_placeholders();
  void set_site(CallSite site);
  /// Without `backward`, it only takes part in the others' pass.
  void run_pass(const std::function<void()>& backward, bool last);

  Mesh mesh_;
  std::optional<at::ScalarType> narrow_;
  std::optional<Placed> placed_;
  std::optional<ShardedOptimizers> optimizers_;
  CallSite site_;
};

}  // namespace lockstep::internal
