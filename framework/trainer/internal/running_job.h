// All that a Trainer holds. The loops work on it directly; modules and callbacks see it as a Job.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/module/internal/attachment.h"
#include "lockstep/framework/module/internal/log_book.h"
#include "lockstep/framework/trainer/internal/vote.h"
#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep::internal {

class RunningJob final : public Job {
 public:
  explicit RunningJob(TrainerOptions given);

  /// Launches and connects if that has not happened, and runs `loops` between the setup and
  /// teardown hooks, with the module on its device. Under a spawning strategy all that happens in
  /// workers, from which only what `loops` returns and the job's state come back.
  State run(Module& module, Stage stage, const std::function<State()>& loops);

  /// Calls a hook of the callbacks and the module, each in its turn.
  template <typename Hook, typename... Arguments>
  void call(Hook hook, Arguments&&... arguments) {
    for (Hooks* each : hooks_) (each->*hook)(arguments...);
  }
  /// The same, for a hook that comes too late for what it would log to be reduced.
  template <typename Hook, typename... Arguments>
  void call_without_logs(Hook hook, Arguments&&... arguments) {
    log_book.closed = true;
    const auto reopen = c10::make_scope_exit([this] { log_book.closed = false; });
    call(hook, arguments...);
  }
  /// As call, with `between` after the module's turn.
  void call_around(void (Hooks::*hook)(), const std::function<void()>& between);

  /// Converts a batch and moves it to the device. Values logged from now on are weighted by its
  /// size.
  Batch begin_batch(const Batch& batch);
  void end_batch() { log_book.context.batch_size.reset(); }
  /// Gives the logger the step or epoch values that it has not had.
  void write_logs(bool per_step);

  const Plan& plan() const override { return plan_; }
  const Communicator& communicator() const override { return strategy->communicator(); }
  const Communicator& data_communicator() const override { return strategy->data_communicator(); }
  at::Device device() const override { return root_device_of(plan_); }
  Module& module() const override;
  const Optimizers& optimizers() const override { return configured; }
  Stage stage() const override { return stage_; }
  Phase phase() const override { return loop.phase; }
  const Progress& progress() const override { return position; }
  int dataloader_index() const override { return loop.dataloader_index; }
  std::optional<int64_t> num_batches() const override { return loop.num_batches; }
  bool validates() const override { return has_validation; }
  LoggedValues callback_metrics() const override { return log_book.all(); }
  LoggedValues progress_bar_metrics() const override { return log_book.for_progress_bar(); }
  const std::filesystem::path& log_dir() const override { return log_dir_; }
  void request_stop() override;
  void save_checkpoint(const std::filesystem::path& path, CallSite site) override;

  struct Loop {
    Phase phase = Phase::kTrain;
    int dataloader_index = 0;
    std::optional<int64_t> num_batches;
  };

  const TrainerOptions options;
  std::shared_ptr<Accelerator> accelerator;
  std::shared_ptr<Precision> precision;
  std::shared_ptr<Strategy> strategy;
  Optimizers configured;
  LogBook log_book;
  Loop loop;
  Progress position;
  /// Set while gradients accumulate. A checkpoint holds no gradients, so it resumes from here.
  std::optional<Progress> step_began_at;
  bool has_validation = false;
  std::optional<int64_t> train_batch_size;
  std::string first_ckpt_path;  ///< The one that `fit` was given.
  std::optional<Vote> vote;     ///< While fitting.
  ProcessGroupPtr side_group;
  /// In the caller of spawned workers: what a checkpoint needs from the last of them that fitted.
  std::optional<State> state_from_workers;

 private:
  LogBook& logs() override { return log_book; }
  void manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) override;
  void manual_step(torch::optim::Optimizer& optimizer) override;

  void choose_parts();
  void launch();
  State spawn(const std::function<State()>& loops);
  State run_here(const std::function<State()>& loops);
  void open_logger();
  void attach(Module& module, std::deque<Attachment>& attachments);
  void run_placed(const std::function<void()>& loops);
  void release(bool failed);

  Plan plan_;
  bool launched_ = false;
  bool logger_opened_ = false;
  bool running_ = false;
  Module* module_ = nullptr;
  Stage stage_ = Stage::kFit;
  std::vector<Hooks*> hooks_;
  std::filesystem::path log_dir_;
};

}  // namespace lockstep::internal
