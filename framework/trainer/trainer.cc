#include "lockstep/framework/trainer/trainer.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/trainer/internal/checkpoint_paths.h"
#include "lockstep/framework/trainer/internal/checkpoints.h"
#include "lockstep/framework/trainer/internal/evaluation.h"
#include "lockstep/framework/trainer/internal/fit_loop.h"
#include "lockstep/framework/trainer/internal/settings.h"

namespace lockstep {
namespace {

using internal::RunningJob;

/// Loads the weights, if any are named, and returns the loaders to use.
DataLoaders prepare(RunningJob& job, const DataLoaders& given, DataLoaders (Module::*own)(),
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

State encode(const auto& entries) {
  State state;
  for (const auto& [name, value] : entries) state.set(name, value);
  return state;
}

LoggedValues evaluate(RunningJob& job, Module& module, Stage stage,
                      const std::function<DataLoaders()>& loaders) {
  const State state = job.run(module, stage, [&] {
    return encode(internal::evaluate(job, loaders(),
                                     stage == Stage::kTest ? Phase::kTest : Phase::kValidate));
  });
  LoggedValues values;
  for (const std::string& key : state.keys()) values[key] = state.get<double>(key);
  return values;
}

}  // namespace

Trainer::Trainer(TrainerOptions options) : job_(std::make_unique<RunningJob>(std::move(options))) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

void Trainer::fit(Module& module, const FitOptions& options, CallSite site) {
  job_->run(module, Stage::kFit, [&] {
    internal::fit(*job_, options, site);
    return State();
  });
}

void Trainer::fit(Module& module, DataLoader train, DataLoaders validation, CallSite site) {
  fit(module, {.train_dataloader = std::move(train), .val_dataloaders = std::move(validation)},
      site);
}

LoggedValues Trainer::validate(Module& module, const DataLoaders& loaders,
                               const std::filesystem::path& ckpt_path) {
  return evaluate(*job_, module, Stage::kValidate, [&] {
    return prepare(*job_, loaders, &Module::val_dataloader, "val_dataloader", ckpt_path);
  });
}

LoggedValues Trainer::test(Module& module, const DataLoaders& loaders,
                           const std::filesystem::path& ckpt_path) {
  return evaluate(*job_, module, Stage::kTest, [&] {
    return prepare(*job_, loaders, &Module::test_dataloader, "test_dataloader", ckpt_path);
  });
}

Batch Trainer::predict(Module& module, const DataLoader& loader,
                       const std::filesystem::path& ckpt_path) {
  return predict(module, DataLoaders(loader), ckpt_path).front();
}

std::vector<Batch> Trainer::predict(Module& module, const DataLoaders& loaders,
                                    const std::filesystem::path& ckpt_path) {
  const State all = job_->run(module, Stage::kPredict, [&] {
    State state;
    const DataLoaders chosen =
        prepare(*job_, loaders, &Module::predict_dataloader, "predict_dataloader", ckpt_path);
    int index = 0;
    for (const Batch& batch : internal::predict(*job_, chosen))
      state.set(std::to_string(index++), encode(batch));
    return state;
  });
  std::vector<Batch> results;
  for (const std::string& loader : all.keys()) {
    const auto tensors = all.get<State>(loader);
    Batch& batch = results.emplace_back();
    for (const std::string& name : tensors.keys()) batch.set(name, tensors.get<at::Tensor>(name));
  }
  return results;
}

void Trainer::save_checkpoint(const std::filesystem::path& path, CallSite site) {
  job_->save_checkpoint(path, site);
}

std::filesystem::path Trainer::save_hpc_snapshot(CallSite site) {
  std::filesystem::path path = internal::hpc_snapshot_path(*job_);
  save_checkpoint(path, site);
  return path;
}

const Plan& Trainer::plan() const { return job_->plan(); }
Accelerator& Trainer::accelerator() const { return *job_->accelerator; }
Strategy& Trainer::strategy() const { return *job_->strategy; }
Precision& Trainer::precision() const { return *job_->precision; }
int64_t Trainer::current_epoch() const { return job_->current_epoch(); }
int64_t Trainer::global_step() const { return job_->global_step(); }
const Optimizers& Trainer::optimizers() const { return job_->optimizers(); }
LoggedValues Trainer::callback_metrics() const { return job_->callback_metrics(); }
LoggedValues Trainer::progress_bar_metrics() const { return job_->progress_bar_metrics(); }
const std::filesystem::path& Trainer::log_dir() const { return job_->log_dir(); }
const std::vector<CallbackPtr>& Trainer::callbacks() const { return job_->options.callbacks; }

std::shared_ptr<ModelCheckpoint> Trainer::checkpoint_callback() const {
  const auto found = internal::callbacks_of_type<ModelCheckpoint>(job_->options);
  return found.empty() ? nullptr : found.front();
}

}  // namespace lockstep
