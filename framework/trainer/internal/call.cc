#include "lockstep/framework/trainer/internal/call.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"
#include "lockstep/framework/trainer/internal/optimization.h"
#include "lockstep/framework/trainer/internal/spawning.h"

namespace lockstep::internal {

Call::Call(Setup& setup, TrainingState& state, Module& module, Stage stage)
    : setup_(setup),
      state_(state),
      module_(module),
      stage_(stage),
      listeners_(setup.options().callbacks, module) {
  constexpr std::array kFirstPhases{Phase::kTrain, Phase::kValidate, Phase::kTest, Phase::kPredict};
  loop_.phase = kFirstPhases.at(static_cast<size_t>(stage));
}

State Call::run(const std::function<State()>& loops) {
  running_ = true;
  const auto stop_running = c10::make_scope_exit([this] { running_ = false; });
  const auto attached = listeners_.attach(*this);
  setup_.refresh_plan();
  if (setup_.workers().empty()) return run_here(loops);
  return run_in_workers(*this, [&] { return run_here(loops); });
}

State Call::run_here(const std::function<State()>& loops) {
  const bool fits = stage_ == Stage::kFit;
  reported_failure_ = false;
  logs().context = {.evaluating = !fits, .ranks_may_sit_out = joins_uneven_inputs()};
  try {
    setup_.connect();
    if (local_rank() == 0) module_.prepare_data();
    communicator().barrier("prepare_data");
    notify(&Hooks::setup, stage_);
    const ScopedMetricRanks metric_ranks(module_, data_communicator());
    if (fits) current_host().observer().on_fit_start();
    State result = run_placed(loops);
    if (fits) {
      current_host().observer().on_fit_end(module_);
      notify_without_logs(&Hooks::on_fit_end);
    }
    notify_without_logs(&Hooks::teardown, stage_);
    return result;
  } catch (const std::exception& error) {
    report_failure();
    notify(&Hooks::on_exception, error);
    throw;
  }
}

State Call::run_placed(const std::function<State()>& loops) {
  State result;
  try {
    precision().convert_module(module_);
    strategy().place(module_);
    result = loops();
  } catch (...) {
    // First, since copying the module back waits for the GPU, which may be in a collective that
    // will never end.
    report_failure();
    try {
      release(/*failed=*/true);
    } catch (const std::exception& error) {  // A broken GPU must not hide what broke it.
      current_host().warn({"release_failed", error.what()});
    }
    writer_.abandon();
    throw;
  }
  release(/*failed=*/false);
  return result;
}

void Call::report_failure() try { throw; } catch (const Preempted&) {
  return;
} catch (const std::exception& error) {
  if (!std::exchange(reported_failure_, true)) current_host().observer().on_failure(error);
} catch (...) {
  return;
}

void Call::release(bool failed) {
  if (strategy().placed()) strategy().release(failed);
  logs().move_to_cpu();
  logs().metrics.suspend(module_);
  current_host().observer().on_metrics(logs().all());
}

Batch Call::begin_batch(const Batch& batch) {
  logs().context.batch_size = batch.size();
  return module_.transfer_batch_to_device(precision().convert_batch(batch), device());
}

void Call::write_logs(bool per_step, int64_t epoch) {
  if (!options().logger.object || !is_global_zero()) return;
  const LoggedValues values = logs().take_for_logger(per_step);
  if (values.empty()) return;
  for (Logger* logger : setup_.loggers()) logger->log_metrics(values, epoch, global_step());
}

void Call::save_checkpoint(const std::filesystem::path& path, CallSite site) {
  save({.path = path, .site = site});
}

void Call::save(SaveRequest request) {
  if (current_host().replaying()) return;
  finish_saving();  // First, since a failure changes what ModelCheckpoint has to save.
  const auto attached = listeners_.attach(*this);
  const auto write = [&] { write_checkpoint(*this, std::move(request)); };
  optimization_ != nullptr ? optimization_->between_steps(write) : write();
}

Optimization& Call::fitting(std::string_view method) const {
  if (optimization_ != nullptr) return *optimization_;
  throw Error(fmt::format("{} works only during fit, from on_fit_start on.", method));
}

at::Tensor Call::gradient_norm() { return fitting("gradient_norm").gradient_norm(); }

void Call::manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) {
  if (phase() != Phase::kTrain) throw Error("A backward pass belongs in training_step.");
  fitting("manual_backward").manual_backward(loss, retain_graph, site);
}

void Call::manual_step(torch::optim::Optimizer& optimizer) {
  fitting("manual_step").manual_step(optimizer);
}

}  // namespace lockstep::internal
