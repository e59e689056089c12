// One call of fit, validate, test or predict. The loops work through it, and modules and callbacks
// see it as their Job.
#pragma once

#include <functional>
#include <optional>

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/checkpoint/internal/writer.h"
#include "lockstep/framework/module/internal/job_internals.h"
#include "lockstep/framework/trainer/internal/listeners.h"
#include "lockstep/framework/trainer/internal/setup.h"
#include "lockstep/framework/trainer/internal/training_state.h"

namespace lockstep::internal {

class Optimization;

class Call final : public JobInternals, public SavesCheckpoints {
 public:
  /// Where the loop that is running stands.
  struct Loop {
    Phase phase = Phase::kTrain;
    int dataloader_index = 0;
    std::optional<int64_t> num_batches;
  };

  Call(Setup& setup, TrainingState& state, Module& module, Stage stage);

  /// Runs `loops` between the setup and teardown hooks, with the module on its device. Under a
  /// spawning strategy that happens in workers, from which only what `loops` returns and the
  /// TrainingState come back.
  State run(const std::function<State()>& loops);
  bool running() const { return running_; }

  Setup& setup() const { return setup_; }
  const TrainerOptions& options() const { return setup_.options(); }
  Strategy& strategy() const { return setup_.strategy(); }
  Precision& precision() const { return setup_.precision(); }
  TrainingState& state() const { return state_; }
  const Listeners& listeners() const { return listeners_; }
  Loop& loop() { return loop_; }
  CheckpointWriter& writer() { return writer_; }

  /// Null unless it is fitting.
  Optimization* optimization() const { return optimization_; }
  void set_optimization(Optimization* optimization) { optimization_ = optimization; }

  template <typename Hook, typename... Arguments>
  void notify(Hook hook, Arguments&&... arguments) const {
    listeners_.notify(hook, arguments...);
  }
  /// For a hook that comes too late for what it would log to be reduced.
  template <typename Hook, typename... Arguments>
  void notify_without_logs(Hook hook, Arguments&&... arguments) {
    logs().closed = true;
    const auto reopen = c10::make_scope_exit([this] { logs().closed = false; });
    notify(hook, arguments...);
  }

  /// Converts a batch and moves it to the device. Values logged from now on are weighted by its
  /// size.
  Batch begin_batch(const Batch& batch);
  void end_batch() { logs().context.batch_size.reset(); }
  /// Gives the loggers the step or epoch values that they have not had.
  void write_logs(bool per_step, int64_t epoch);

  const Plan& plan() const override { return setup_.plan(); }
  const Communicator& communicator() const override { return strategy().communicator(); }
  const Communicator& data_communicator() const override { return strategy().data_communicator(); }
  at::Device device() const override { return root_device_of(plan()); }
  Module& module() const override { return module_; }
  const Optimizers& optimizers() const override { return state_.optimizers; }
  Stage stage() const override { return stage_; }
  Phase phase() const override { return loop_.phase; }
  const Progress& progress() const override { return state_.position; }
  int dataloader_index() const override { return loop_.dataloader_index; }
  std::optional<int64_t> num_batches() const override { return loop_.num_batches; }
  bool validates() const override { return state_.fit.validates; }
  bool joins_uneven_inputs() const override { return strategy().options().join_uneven_inputs; }
  at::Tensor gradient_norm() override;
  LoggedValues callback_metrics() const override { return state_.logs.all(); }
  LoggedValues progress_bar_metrics() const override { return state_.logs.for_progress_bar(); }
  const std::filesystem::path& log_dir() const override { return setup_.log_dir(); }
  void request_stop() override { state_.stop_requested |= optimization_ != nullptr; }
  /// Works after run() too.
  void save_checkpoint(const std::filesystem::path& path, CallSite site) override;
  void save(SaveRequest request) override;
  void finish_saving() override { writer_.finish(); }
  /// Outside the loop of `fit` there is no training to go on with.
  bool saves_in_background() const override {
    return options().checkpoint.background && optimization_ != nullptr;
  }

  LogBook& logs() override { return state_.logs; }
  void manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) override;
  void manual_step(torch::optim::Optimizer& optimizer) override;

 private:
  State run_here(const std::function<State()>& loops);
  State run_placed(const std::function<State()>& loops);
  /// Tells the host of the exception that is being handled, once.
  void report_failure();
  void release(bool failed);
  Optimization& fitting(std::string_view method) const;

  Setup& setup_;
  TrainingState& state_;
  Module& module_;
  Stage stage_;
  Listeners listeners_;
  Loop loop_;
  CheckpointWriter writer_;
  Optimization* optimization_ = nullptr;
  bool running_ = false;
  bool reported_failure_ = false;
};

}  // namespace lockstep::internal
