// Runs a module's loops on whatever devices and cluster the program finds itself.
//
//   lockstep::Trainer trainer({.devices = 4, .strategy = "ddp", .max_epochs = 3});
//   trainer.fit(model, training_loader, validation_loader);
//   const auto results = trainer.test(model, test_loader);
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/framework/callbacks/model_checkpoint.h"
#include "lockstep/framework/module/module.h"
#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep {

struct FitOptions {
  /// By default the module's own.
  std::optional<DataLoader> train_dataloader;
  DataLoaders val_dataloaders;
  /// A checkpoint to resume from, or "last" for the newest that there is, if any. Without one, or
  /// with "hpc", this fit's HPC snapshot in default_root_dir is resumed, if it has one.
  std::filesystem::path ckpt_path;
};

/// Every rank must make the same calls. The first of them starts the other processes, if the
/// strategy needs any, and each leaves the module on the CPU. Not thread-safe.
class Trainer {
 public:
  /// Starts nothing. Throws MisconfigurationError for options that cannot work here.
  explicit Trainer(TrainerOptions options = {});
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  /// Throws Preempted once it has saved a snapshot after SIGUSR1 or SIGTERM.
  void fit(Module& module, const FitOptions& options = {},
           CallSite site = std::source_location::current());
  void fit(Module& module, DataLoader train, DataLoaders validation = {},
           CallSite site = std::source_location::current());

  // These see each sample exactly once, and give every rank the whole result. `ckpt_path` names
  // weights to load first: a file, "best" or "last".

  /// With several loaders, keys end in "/dataloader_idx_0" and so on.
  LoggedValues validate(Module& module, const DataLoaders& loaders = {},
                        const std::filesystem::path& ckpt_path = {});
  LoggedValues test(Module& module, const DataLoaders& loaders = {},
                    const std::filesystem::path& ckpt_path = {});
  /// On the CPU, in the order of the dataset. A stream's come rank by rank.
  Batch predict(Module& module, const DataLoader& loader,
                const std::filesystem::path& ckpt_path = {});
  /// One result for each loader.
  std::vector<Batch> predict(Module& module, const DataLoaders& loaders = {},
                             const std::filesystem::path& ckpt_path = {});

  // These save the module of the last call, which must still exist.

  void save_checkpoint(const std::filesystem::path& path,
                       CallSite site = std::source_location::current());
  /// Saves where the next `fit` with this default_root_dir will find it, and returns the path.
  std::filesystem::path save_hpc_snapshot(CallSite site = std::source_location::current());

  const Plan& plan() const;
  int global_rank() const { return plan().placement.rank; }
  int local_rank() const { return plan().placement.local_rank; }
  int world_size() const { return plan().placement.world_size; }
  bool is_global_zero() const { return global_rank() == 0; }
  Accelerator& accelerator() const;
  Strategy& strategy() const;
  Precision& precision() const;

  int64_t current_epoch() const;
  int64_t global_step() const;
  const Optimizers& optimizers() const;
  LoggedValues callback_metrics() const;
  LoggedValues progress_bar_metrics() const;
  const std::filesystem::path& log_dir() const;
  /// In the order in which they are called, with the default ones.
  const std::vector<CallbackPtr>& callbacks() const;
  /// The first ModelCheckpoint, or null.
  std::shared_ptr<ModelCheckpoint> checkpoint_callback() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
