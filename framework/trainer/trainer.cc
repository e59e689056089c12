#include "lockstep/framework/trainer/trainer.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoint_paths.h"
#include "lockstep/framework/trainer/internal/evaluation.h"
#include "lockstep/framework/trainer/internal/fit_loop.h"
#include "lockstep/framework/trainer/internal/resume.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep {
namespace {

using internal::Call;

/// Loads the weights, if any are named, and returns the loaders to use.
DataLoaders prepare(Call& job, const DataLoaders& given, DataLoaders (Module::*own)(),
                    std::string_view method, const std::filesystem::path& ckpt_path) {
  if (!ckpt_path.empty()) {
    internal::load_weights(job, internal::checkpoint_to_evaluate(job, ckpt_path));
  }
  DataLoaders loaders = given.empty() ? (job.module().*own)() : given;
  if (loaders.empty()) {
    throw MisconfigurationError(
        fmt::format("There is no data. Give the Trainer a loader, or override {}.", method));
  }
  return loaders;
}

// Results are States, so that they can come back from spawned workers.
LoggedValues evaluate(Call& job, const std::function<DataLoaders()>& loaders) {
  const Phase phase = job.phase();
  const State state =
      job.run([&] { return internal::state_of(internal::evaluate(job, loaders(), phase)); });
  LoggedValues values;
  for (const std::string& key : state.keys()) values[key] = state.get<double>(key);
  return values;
}

}  // namespace

struct Trainer::Parts {
  explicit Parts(TrainerOptions options) : setup(std::move(options)) {}

  Call& begin(Module& module, Stage stage) {
    if (call && call->running()) {
      throw Error("This Trainer is running already. A hook cannot call it again.");
    }
    return call.emplace(setup, state, module, stage);
  }

  Call& last_call() {
    if (!call) throw Error("The Trainer has no module yet. Call fit first.");
    return *call;
  }

  internal::Setup setup;
  internal::TrainingState state;
  std::optional<Call> call;
};

Trainer::Trainer(TrainerOptions options) : parts_(std::make_unique<Parts>(std::move(options))) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

void Trainer::fit(Module& module, const FitOptions& options, CallSite site) {
  Call& job = parts_->begin(module, Stage::kFit);
  const std::filesystem::path& root = job.options().default_root_dir;
  internal::FitIdentity& identity = parts_->state.fit.identity = {root, module, site};
  job.run([&] {
    internal::fit(job, options, site);
    return State();
  });
  // A trial run resumes nothing and saves nothing, and a restarted job may well leave it out.
  if (job.options().fast_dev_run == 0) identity.finish(root);
}

void Trainer::fit(Module& module, DataLoader train, DataLoaders validation, CallSite site) {
  fit(module, {.train_dataloader = std::move(train), .val_dataloaders = std::move(validation)},
      site);
}

LoggedValues Trainer::validate(Module& module, const DataLoaders& loaders,
                               const std::filesystem::path& ckpt_path) {
  Call& job = parts_->begin(module, Stage::kValidate);
  return evaluate(job, [&] {
    return prepare(job, loaders, &Module::val_dataloader, "val_dataloader", ckpt_path);
  });
}

LoggedValues Trainer::test(Module& module, const DataLoaders& loaders,
                           const std::filesystem::path& ckpt_path) {
  Call& job = parts_->begin(module, Stage::kTest);
  return evaluate(job, [&] {
    return prepare(job, loaders, &Module::test_dataloader, "test_dataloader", ckpt_path);
  });
}

Batch Trainer::predict(Module& module, const DataLoader& loader,
                       const std::filesystem::path& ckpt_path) {
  return predict(module, DataLoaders(loader), ckpt_path).front();
}

std::vector<Batch> Trainer::predict(Module& module, const DataLoaders& loaders,
                                    const std::filesystem::path& ckpt_path) {
  Call& job = parts_->begin(module, Stage::kPredict);
  const State all = job.run([&] {
    State state;
    const DataLoaders chosen =
        prepare(job, loaders, &Module::predict_dataloader, "predict_dataloader", ckpt_path);
    int index = 0;
    for (const Batch& batch : internal::predict(job, chosen))
      state.set(std::to_string(index++), internal::state_of(batch));
    return state;
  });
  std::vector<Batch> results;
  for (const std::string& loader : all.keys()) {
    results.push_back(internal::batch_of(all.get<State>(loader)));
  }
  return results;
}

void Trainer::save_checkpoint(const std::filesystem::path& path, CallSite site) {
  Call& job = parts_->last_call();
  job.save_checkpoint(path, site);
  if (internal::is_hpc_snapshot(path) && !job.running()) {
    internal::FitIdentity::leave_snapshot(path.parent_path());
  }
}

std::filesystem::path Trainer::save_hpc_snapshot(CallSite site) {
  std::filesystem::path path = internal::hpc_snapshot_path(parts_->last_call());
  save_checkpoint(path, site);
  return path;
}

const Plan& Trainer::plan() const { return parts_->setup.plan(); }
Accelerator& Trainer::accelerator() const { return parts_->setup.accelerator(); }
Strategy& Trainer::strategy() const { return parts_->setup.strategy(); }
Precision& Trainer::precision() const { return parts_->setup.precision(); }
int64_t Trainer::current_epoch() const { return parts_->state.position.epoch; }
int64_t Trainer::global_step() const { return parts_->state.position.global_step; }
const Optimizers& Trainer::optimizers() const { return parts_->state.optimizers; }
LoggedValues Trainer::callback_metrics() const { return parts_->state.logs.all(); }
LoggedValues Trainer::progress_bar_metrics() const { return parts_->state.logs.for_progress_bar(); }
const std::filesystem::path& Trainer::log_dir() const { return parts_->setup.log_dir(); }

const std::vector<CallbackPtr>& Trainer::callbacks() const {
  return parts_->setup.options().callbacks;
}

std::shared_ptr<ModelCheckpoint> Trainer::checkpoint_callback() const {
  const auto found = internal::callbacks_of_type<ModelCheckpoint>(parts_->setup.options());
  return found.empty() ? nullptr : found.front();
}

}  // namespace lockstep
