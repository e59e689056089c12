// How a module is laid over devices and ranks. This base runs it on one device; the others override
// what they do differently. To change one step of a strategy, derive from it and give the Trainer
// your object.
#pragma once

#include <functional>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/module/module.h"
#include "lockstep/framework/plan/plan.h"
#include "lockstep/framework/state/part.h"
#include "lockstep/framework/strategies/strategy_options.h"

namespace lockstep {

struct BackwardOptions {
  /// False while gradients accumulate: the ranks then need not exchange them.
  bool reduce = true;
  bool retain_graph = false;
};

/// What one rank has of an optimizer's state.
struct HeldState {
  /// As optimizer_state lays it out, but each tensor has only the elements of its parameter's part.
  State state;
  std::vector<Part> parts;  ///< By the parameter's number.
};

/// The Trainer calls connect() once. Each of its methods then calls place(), wrap() if it fits, the
/// steps, and release(). Every rank makes the same calls, so any of them may use collectives.
class Strategy {
 public:
  /// One of a module's evaluation steps.
  using Step = std::function<Batch(Module&, const Batch&)>;

  explicit Strategy(StrategyOptions options = {}) : options_(std::move(options)) {}
  Strategy(const Strategy&) = delete;
  Strategy& operator=(const Strategy&) = delete;
  virtual ~Strategy() = default;

  virtual StrategyKind kind() const = 0;
  const StrategyOptions& options() const { return options_; }
  /// The backend that connect() uses under `plan`. Empty if there is no process group.
  std::string backend(const Plan& plan) const;

  /// Throws MisconfigurationError if it cannot run under `plan`. Called before anything is started.
  virtual void check(const Plan& /*plan*/) const {}

  /// Meets the other ranks.
  virtual void connect(const Plan& plan);
  at::Device root_device() const { return ranks_.device(); }
  const Communicator& communicator() const { return ranks_; }
  /// The ranks among which the data is divided: all, unless several work on the same batch.
  virtual const Communicator& data_communicator() const { return ranks_; }
  /// The ranks that hold the same parameters as this one. By default those of data_communicator(),
  /// with the ranks that share a batch next to each other.
  virtual Replicas replicas() const;

  /// Puts the module on its devices. It must outlive release().
  virtual void place(Module& module);
  bool placed() const { return module_ != nullptr; }
  /// Prepares the module and its optimizers for fitting.
  virtual void wrap(const Optimizers& optimizers, CallSite site);
  bool wrapped() const { return wrapped_; }
  /// Undoes place() and wrap(), which leaves the module and the optimizers' state on the CPU. After
  /// a failure the other ranks may be gone, so `failed` forbids collectives.
  virtual void release(bool failed);

  /// Called before the first training batch of each optimizer step.
  virtual void begin_step(CallSite /*site*/) {}
  virtual at::Tensor training_step(const Batch& batch, int64_t index);
  /// `loss` is undefined if the step returned none.
  virtual void backward(const at::Tensor& loss, const BackwardOptions& options, CallSite site);
  /// Takes part in the others' training batch with nothing to contribute.
  virtual void shadow_batch(bool /*reduce*/, CallSite /*site*/) {}
  /// Those of the module's that a backward pass leaves without a gradient on this rank, since other
  /// ranks or other tensors hold it. A hook that uses one is warned of.
  virtual std::vector<at::Tensor> parameters_with_gradients_elsewhere() { return {}; }
  /// Of all the optimizer's gradients, wherever they are held.
  virtual at::Tensor gradient_norm(const torch::optim::Optimizer& optimizer);
  virtual void optimizer_step(torch::optim::Optimizer& optimizer);

  /// Ranks may take different numbers of evaluation steps between these two.
  virtual void begin_evaluation() {}
  virtual Batch evaluation_step(const Step& step, const Batch& batch);
  virtual void end_evaluation() {}

  // What checkpoints hold is whole, whatever each rank has of it. Only rank 0's result counts.
  // Optimizers can be saved after release() too.

  virtual State weights();
  virtual void load_weights(const State& weights);
  virtual State optimizer_state(const torch::optim::Optimizer& optimizer);
  virtual void load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state);

  // The same without gathering: each rank's own parts.

  /// Every parameter and buffer, in the order of state_dict, also those of which it has nothing.
  virtual std::vector<HeldTensor> held_weights();
  /// Every rank must call it after writing into the held values.
  virtual void weights_changed() {}
  virtual HeldState held_state(const torch::optim::Optimizer& optimizer);
  /// Each tensor of `state` has the elements of its parameter's part, in any shape.
  virtual void load_held_state(torch::optim::Optimizer& optimizer, const State& state);

 protected:
  Module& module() const { return *module_; }
  /// What place() does apart from moving the module.
  void adopt(Module& module);
  /// Gives all ranks of data_communicator() the buffers of their first.
  void share_buffers(CallSite site) const;

 private:
  StrategyOptions options_;
  Communicator ranks_;
  Module* module_ = nullptr;
  std::vector<OptimizerPtr> optimizers_;
  bool wrapped_ = false;
};

/// "single".
class SingleDeviceStrategy : public Strategy {
 public:
  using Strategy::Strategy;
  StrategyKind kind() const override { return {}; }
};

}  // namespace lockstep
