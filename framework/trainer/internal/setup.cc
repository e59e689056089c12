#include "lockstep/framework/trainer/internal/setup.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/checkpoint/internal/together.h"
#include "lockstep/framework/loggers/versioned_logger.h"
#include "lockstep/framework/strategies/internal/make_strategy.h"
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

}  // namespace

Setup::Setup(TrainerOptions given)
    : options_(settle(std::move(given))),
      accelerator_(options_.accelerator.object),
      precision_(options_.precision.object),
      strategy_(options_.strategy.object) {
  refresh_plan();
}

void Setup::refresh_plan() {
  if (connected_) return;
  plan_ = resolve_plan(options_);
  if (!accelerator_ && plan_.accelerator == AcceleratorKind::kGpu) {
    accelerator_ = std::make_shared<GpuAccelerator>();
  }
  if (!accelerator_) accelerator_ = std::make_shared<CpuAccelerator>();
  if (!precision_) precision_ = make_precision(plan_.precision);
  if (!strategy_ || strategy_->kind().name != plan_.strategy.name) {
    strategy_ = make_strategy(plan_.strategy, options_.strategy.options);
  }
  plan_.strategy = strategy_->kind();
}

std::vector<Child> Setup::children_from(int local_rank) const {
  std::vector<Child> children;
  for (int i = local_rank; i < std::ssize(plan_.launch); ++i) {
    children.push_back({.rank = plan_.placement.rank + i, .variables = plan_.launch[i]});
  }
  return children;
}

std::vector<Child> Setup::workers() const {
  return plan_.strategy.launching == Launching::kSpawn ? children_from(0) : std::vector<Child>();
}

void Setup::as_worker(const std::function<void()>& work) {
  const auto as_caller = c10::make_scope_exit([this, plan = plan_] {
    plan_ = plan;
    connected_ = false;
  });
  refresh_plan();
  work();
}

void Setup::connect() {
  if (connected_) return accelerator_->setup_device(root_device_of(plan_));
  Host& host = current_host();
  host.observer().on_job_start(facts_of(plan_, *strategy_));
  if (plan_.placement.local_rank == 0) {
    for (const Warning& warning : plan_.warnings) host.warn(warning);
  }
  strategy_->check(plan_);
  if (!plan_.launch.empty()) {
    host.relaunch(children_from(1));
    for (const auto& [name, value] : plan_.launch.front()) host.set_env(name, value);
  }
  accelerator_->setup_device(root_device_of(plan_));
  strategy_->connect(plan_);
  connected_ = true;
  open_loggers();
}

const ProcessGroupPtr& Setup::side_group() {
  if (!side_group_) {
    side_group_ =
        current_host().new_group(strategy_->communicator().process_group(), {.backend = "gloo"});
  }
  return side_group_;
}

std::vector<Logger*> Setup::loggers() const {
  std::vector<Logger*> all;
  if (options_.logger.object) all.push_back(options_.logger.object.get());
  for (const auto& other : options_.logger.others) all.push_back(other.get());
  return all;
}

void Setup::open_loggers() {
  if (!log_dirs_.empty()) return;
  constexpr std::string_view kPurpose = "log folder";
  const Communicator& ranks = strategy_->communicator();
  const std::vector<Logger*> all = loggers();
  std::vector<std::filesystem::path> folders;
  for (Logger* logger : all) {
    const std::string folder = from_rank_zero(ranks, kPurpose, {}, [&] {
      if (auto* versioned = dynamic_cast<VersionedLogger*>(logger)) {
        versioned->share_version(folders, options_.default_root_dir);
      }
      return logger->open(options_.default_root_dir).string();
    });
    folders.emplace_back(folder);
  }
  log_dirs_ = std::move(folders);
}

void Setup::adopt_log_dirs(std::vector<std::filesystem::path> folders) {
  if (folders.empty()) return;
  log_dirs_ = std::move(folders);
  for (size_t i = 0; plan_.placement.rank == 0 && i < log_dirs_.size(); ++i) {
    loggers().at(i)->reopen(log_dirs_[i]);
  }
}

}  // namespace lockstep::internal
