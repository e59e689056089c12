#include "lockstep/framework/trainer/internal/running_job.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/checkpoint/internal/file.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/framework/strategies/internal/make_strategy.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"
#include "lockstep/framework/trainer/internal/optimization.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep::internal {
namespace {

JobFacts facts_of(const Plan& plan, const Strategy& strategy) {
  const Placement& placement = plan.placement;
  const std::string backend = strategy.backend(plan);
  return {.accelerator = plan.accelerator == AcceleratorKind::kGpu ? "gpu" : "cpu",
          .strategy = plan.strategy.name,
          .backend = backend,
          .environment = plan.environment,
          .main_address = backend.empty() ? "" : placement.main_address,
          .main_port = backend.empty() ? 0 : placement.main_port,
          .world_size = placement.world_size,
          .rank = placement.rank,
          .local_rank = placement.local_rank,
          .node_rank = placement.node_rank,
          .gpus = plan.own_gpus};
}

std::vector<Child> children_of(const Plan& plan, int first) {
  std::vector<Child> children;
  for (int i = first; i < std::ssize(plan.launch); ++i) {
    children.push_back({.rank = plan.placement.rank + i, .variables = plan.launch[i]});
  }
  return children;
}

Phase first_phase(Stage stage) {
  constexpr std::array kPhases{Phase::kTrain, Phase::kValidate, Phase::kTest, Phase::kPredict};
  return kPhases.at(static_cast<size_t>(stage));
}

}  // namespace

RunningJob::RunningJob(TrainerOptions given)
    : options(settle(std::move(given))),
      accelerator(options.accelerator.object),
      precision(options.precision.object),
      strategy(options.strategy.object),
      log_dir_(options.default_root_dir) {
  choose_parts();
}

void RunningJob::choose_parts() {
  plan_ = resolve_plan(options);
  if (!accelerator && plan_.accelerator == AcceleratorKind::kGpu) {
    accelerator = std::make_shared<GpuAccelerator>();
  }
  if (!accelerator) accelerator = std::make_shared<CpuAccelerator>();
  if (!precision) precision = make_precision(plan_.precision);
  if (!strategy || strategy->kind().name != plan_.strategy.name) {
    strategy = make_strategy(plan_.strategy, options.strategy.options);
  }
  plan_.strategy = strategy->kind();
}

void RunningJob::launch() {
  Host& host = current_host();
  host.observer().on_job_start(facts_of(plan_, *strategy));
  if (local_rank() == 0) {
    for (const Warning& warning : plan_.warnings) host.warn(warning);
  }
  if (!plan_.launch.empty()) {
    host.relaunch(children_of(plan_, /*first=*/1));
    for (const auto& [name, value] : plan_.launch.front()) host.set_env(name, value);
  }
  accelerator->setup_device(device());
  strategy->connect(plan_);
  launched_ = true;
  open_logger();
}

void RunningJob::open_logger() {
  if (!options.logger.object || std::exchange(logger_opened_, true)) return;
  constexpr std::string_view kPurpose = "log folder";
  on_rank_zero(communicator(), kPurpose, {},
               [&] { log_dir_ = options.logger.object->open(options.default_root_dir); });
  log_dir_ = communicator().broadcast_text(log_dir_.string(), 0, kPurpose);
}

void RunningJob::attach(Module& module, std::deque<Attachment>& attachments) {
  module_ = &module;
  hooks_.clear();
  int64_t before_module = 0;
  for (const CallbackPtr& callback : options.callbacks) {
    hooks_.push_back(callback.get());
    before_module += callback->turn() == Callback::Turn::kBeforeModule ? 1 : 0;
  }
  hooks_.insert(hooks_.begin() + before_module, &module);
  for (Hooks* hooks : hooks_) attachments.emplace_back(*hooks, *this);
}

State RunningJob::run(Module& module, Stage stage, const std::function<State()>& loops) {
  if (running_) throw Error("This Trainer is running already. A hook cannot call it again.");
  running_ = true;
  const auto stop_running = c10::make_scope_exit([this] { running_ = false; });
  std::deque<Attachment> attachments;
  attach(module, attachments);
  stage_ = stage;
  loop = {.phase = first_phase(stage)};
  if (!launched_) choose_parts();  // Another Trainer may have launched since this one was made.
  const bool spawns = plan_.strategy.launching == Launching::kSpawn && !plan_.launch.empty();
  return spawns ? spawn(loops) : run_here(loops);
}

State RunningJob::spawn(const std::function<State()>& loops) {
  const auto hand_over = [this](State state) {
    if (logger_opened_) state.set("log_dir", log_dir_.string());
    return to_bytes(state.value());
  };
  const auto take_over = [this](const std::string& bytes) {
    const State state(from_bytes(bytes));
    load_handover(*this, state);
    if (!state.contains("log_dir")) return state;
    log_dir_ = state.get<std::string>("log_dir");
    logger_opened_ = true;
    if (is_global_zero()) options.logger.object->reopen(log_dir_);
    return state;
  };
  const auto work = [&](const std::string& input) {
    const auto as_caller = c10::make_scope_exit([this, plan = plan_] {
      plan_ = plan;
      launched_ = false;
    });
    choose_parts();
    take_over(input);
    const State result = run_here(loops);
    State state = make_handover(*this);
    state.set("result", result);
    if (stage_ == Stage::kFit) state.set("for_checkpoint", gather_job_state(*this, {}));
    return local_rank() == 0 ? hand_over(state) : std::string();
  };
  for (const Warning& warning : plan_.warnings) current_host().warn(warning);
  const State state = take_over(current_host().spawn(
      {children_of(plan_, /*first=*/0), [&] { return hand_over(make_handover(*this)); }, work}));
  if (stage_ == Stage::kFit) state_from_workers = state.get<State>("for_checkpoint");
  return state.get<State>("result");
}

State RunningJob::run_here(const std::function<State()>& loops) {
  Module& module = *module_;
  const Stage stage = stage_;
  State result;
  log_book.context = {.evaluating = stage != Stage::kFit};
  try {
    if (!launched_) launch();
    accelerator->setup_device(device());
    if (local_rank() == 0) module.prepare_data();
    communicator().barrier("prepare_data");
    call(&Hooks::setup, stage);
    const ScopedMetricRanks metric_ranks(module, data_communicator());
    if (stage == Stage::kFit) current_host().observer().on_fit_start();
    run_placed([&] { result = loops(); });
    if (stage == Stage::kFit) {
      current_host().observer().on_fit_end(module);
      call_without_logs(&Hooks::on_fit_end);
    }
    call_without_logs(&Hooks::teardown, stage);
  } catch (const std::exception& error) {
    if (dynamic_cast<const Preempted*>(&error) == nullptr) {
      current_host().observer().on_failure(error);
    }
    call(&Hooks::on_exception, error);
    throw;
  }
  return result;
}

void RunningJob::run_placed(const std::function<void()>& loops) {
  try {
    precision->convert_module(*module_);
    strategy->place(*module_);
    loops();
  } catch (...) {
    try {
      release(/*failed=*/true);
    } catch (const std::exception& error) {  // A broken GPU must not hide what broke it.
      current_host().warn({"release_failed", error.what()});
    }
    throw;
  }
  release(/*failed=*/false);
}

void RunningJob::release(bool failed) {
  vote.reset();
  if (strategy->placed()) strategy->release(failed);
  log_book.move_to_cpu();
  log_book.metrics.suspend(*module_);
  current_host().observer().on_metrics(log_book.all());
}

void RunningJob::call_around(void (Hooks::*hook)(), const std::function<void()>& between) {
  for (Hooks* each : hooks_) {
    (each->*hook)();
    if (each == module_) between();
  }
}

Batch RunningJob::begin_batch(const Batch& batch) {
  log_book.context.batch_size = batch.size();
  return module_->transfer_batch_to_device(precision->convert_batch(batch), device());
}

void RunningJob::write_logs(bool per_step) {
  if (!options.logger.object || !is_global_zero()) return;
  const LoggedValues values = log_book.take_for_logger(per_step);
  if (!values.empty()) options.logger.object->log_metrics(values, current_epoch(), global_step());
}

Module& RunningJob::module() const {
  if (module_ == nullptr) throw Error("The Trainer has no module yet. Call fit first.");
  return *module_;
}

void RunningJob::request_stop() {
  if (vote) vote->request_stop();
}

void RunningJob::save_checkpoint(const std::filesystem::path& path, CallSite site) {
  std::deque<Attachment> attachments;
  if (current_host().replaying()) return;
  if (!running_) attach(module(), attachments);
  write_checkpoint(*this, path, site);
}

void RunningJob::manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) {
  backward(*this, loss, {.retain_graph = retain_graph}, site);
}

void RunningJob::manual_step(torch::optim::Optimizer& optimizer) {
  step_optimizer(*this, optimizer);
  count_step(*this);
}

}  // namespace lockstep::internal
