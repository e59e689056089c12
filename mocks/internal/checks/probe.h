// The part of the checks that runs inside a process: it turns tensors into observations.
#pragma once

#include <functional>
#include <map>

#include "lockstep/framework/host/observer.h"
#include "lockstep/mocks/internal/checks/generator_states.h"
#include "lockstep/mocks/internal/checks/loop_watch.h"
#include "lockstep/mocks/internal/checks/memory_check.h"
#include "lockstep/mocks/internal/checks/observation.h"
#include "lockstep/mocks/internal/checks/update_watch.h"

namespace lockstep::test::internal {

/// It draws no random number, starts no collective and holds no tensor.
class Probe {
 public:
  struct Outlets {
    std::function<void(const Observation&)> observe;
    std::function<void(const Warning&)> warn;
    std::function<int64_t()> gpu_bytes;
  };
  explicit Probe(Outlets outlets) : outlets_(std::move(outlets)) {}

  void on_fit_start();
  void on_fit_end();
  /// Between two steps, when no batch is alive.
  void on_train_batch(int64_t step, const GpuProcess& gpus);
  void on_training_step(const GpuProcess& gpus);
  /// What the forward pass has drawn so far counts as the model's, or does not.
  void note_draws();
  void forget_draws(const GpuProcess& gpus);

  void on_loss(int64_t step, const at::Tensor& loss);
  /// What this rank gives to a reduction, before the others' is mixed in.
  void on_reduction(const std::vector<at::Tensor>& inputs, bool of_gradients);
  void on_update(const torch::optim::Optimizer& optimizer) { optimizers_.push_back(&optimizer); }
  void on_optimizer_step(int64_t step, const torch::nn::Module& module, const Replicas& replicas);

  void on_pass_start(int64_t step, const DataPass& pass);
  void on_samples(bool training, const Batch& batch, std::span<const int64_t> indices);
  void on_pass_end(bool training, bool whole);

  // For a hand-written loop.

  /// On the rank's own thread.
  void on_join_without_trainer(const GpuProcess& gpus) { loop_.start(gpus); }
  void on_subgroup(int size) {
    if (smallest_subgroup_ == 0 || size < smallest_subgroup_) smallest_subgroup_ = size;
  }
  void on_noted_step(int64_t step, const torch::nn::Module& module, const StepNotes& notes,
                     int rank, int world_size);
  void on_noted_validation(int64_t step, const Batch& batch, int rank, int world_size);

  /// For a program that notes nothing. `optimizer` is the same number on ranks that step together.
  /// `origins` has, for each parameter, a number that its replicas share, or 0 if that is unknown.
  void on_unnoted_step(int64_t step, const Parameters& parameters,
                       std::span<const uint64_t> origins, const Replicas& optimizer,
                       const std::string& place);

  /// Reports what is still open, as the process ends or fails.
  void flush();

 private:
  void end_forward_pass();
  void check_noted_step(int64_t step, const torch::nn::Module& module, const StepNotes& notes,
                        int rank, int world_size);
  void check_step(int64_t step, const torch::nn::Module& module, const Parameters& parameters,
                  const Replicas& compared, uint64_t key, UpdateWatch::Step update);
  void note_non_finite(int64_t step, NonFiniteObservation::Kind kind, const std::string& name = {});

  struct OpenPass {
    PassObservation observation;
    int64_t may_drop = 0;
    bool wants_rows = false;
  };

  /// A loop may train several in turn.
  struct Model {
    ParameterLayout layout;
    UpdateWatch updates;
  };

  Outlets outlets_;
  LoopWatch loop_;
  std::map<uint64_t, Model> models_;
  std::optional<uint64_t> last_model_;
  int smallest_subgroup_ = 0;
  std::vector<const torch::optim::Optimizer*> optimizers_;  ///< That have updated in this step.
  uint64_t batches_ = 0;
  std::optional<GeneratorStates> generators_;  ///< As the forward pass began, if it is watched.
  uint64_t draws_ = 0;
  MemoryCheck memory_;
  int64_t bytes_before_fit_ = 0;
  int64_t bytes_in_metrics_ = 0;
  bool reduced_ = false;
  bool gradients_overflowed_ = false;
  bool saw_non_finite_ = false;
  std::map<bool, OpenPass> open_;  ///< By whether it trains. A validation can interrupt an epoch.
  std::map<bool, bool> rows_taken_;
};

}  // namespace lockstep::test::internal
