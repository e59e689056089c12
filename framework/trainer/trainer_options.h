// The Trainer's options, under Lightning's names. C++ wants them in the order in which they stand.
#pragma once

#include <concepts>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "lockstep/framework/accelerators/accelerator.h"
#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/framework/checkpoint/checkpoint_options.h"
#include "lockstep/framework/cluster/cluster_environment.h"
#include "lockstep/framework/devices/devices.h"
#include "lockstep/framework/loggers/logger.h"
#include "lockstep/framework/optim/clipping.h"
#include "lockstep/framework/precision/precision.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep {

/// A name, or an object of your own, which is then used as given.
template <typename Role>
struct Choice {
  Choice(const char* text) : name(text) {}
  Choice(std::string text) : name(std::move(text)) {}
  Choice(int bits)
    requires std::same_as<Role, Precision>
      : name(std::to_string(bits)) {}
  template <std::derived_from<Role> T>
  Choice(std::shared_ptr<T> own) : object(std::move(own)) {}

  std::string name;
  std::shared_ptr<Role> object;
};

/// A name, a name with options, or an object of your own.
struct StrategyChoice {
  StrategyChoice(const char* name) : options{.name = name} {}
  StrategyChoice(std::string name) : options{.name = std::move(name)} {}
  StrategyChoice(StrategyOptions given) : options(std::move(given)) {}
  template <std::derived_from<Strategy> T>
  StrategyChoice(std::shared_ptr<T> own) : object(std::move(own)) {}

  StrategyOptions options;
  std::shared_ptr<Strategy> object;
};

/// True for a CsvLogger, false for none, a logger, or several in braces.
struct LoggerChoice {
  LoggerChoice(std::same_as<bool> auto on) : enabled(on) {}
  template <std::derived_from<Logger> T>
  LoggerChoice(std::shared_ptr<T> own) : enabled(own != nullptr), object(std::move(own)) {}
  LoggerChoice(const std::vector<std::shared_ptr<Logger>>& several) : enabled(false) {
    for (const auto& logger : several) {
      if (!logger) continue;
      (std::exchange(enabled, true) ? others.emplace_back() : object) = logger;
    }
  }
  template <std::derived_from<Logger>... T>
    requires(sizeof...(T) > 1)
  LoggerChoice(std::shared_ptr<T>... several)
      : LoggerChoice(std::vector<std::shared_ptr<Logger>>{std::move(several)...}) {}

  bool enabled;
  std::shared_ptr<Logger> object;  ///< The first. Checkpoints go to its folder.
  std::vector<std::shared_ptr<Logger>> others;
};

/// A whole number counts each rank's batches. Any other is a fraction of them, so 1.0 means all.
struct BatchCount {
  BatchCount(std::integral auto count) : value(static_cast<int64_t>(count)) {}
  BatchCount(double fraction) : value(fraction) {}

  std::variant<int64_t, double> value;
};

struct TrainerOptions {
  Choice<Accelerator> accelerator = "auto";  ///< "cpu" or "gpu".
  Devices devices;
  Devices gpus;                  ///< The older spelling: implies "gpu", and reads any text as ids.
  std::optional<int> num_nodes;  ///< By default whatever the launcher says.
  StrategyChoice strategy = "auto";
  Choice<Precision> precision = 32;                       ///< 64, "bf16-mixed" or "16-mixed".
  std::shared_ptr<const ClusterEnvironment> environment;  ///< By default the detected one.

  /// -1 means no limit. Unless max_steps is given, max_epochs is 1000 by default.
  std::optional<int64_t> max_epochs;
  std::optional<int64_t> max_steps;
  /// A request to stop waits until both are reached.
  int64_t min_epochs = 0;
  int64_t min_steps = 0;

  BatchCount limit_train_batches = 1.0;
  BatchCount limit_val_batches = 1.0;
  BatchCount limit_test_batches = 1.0;
  BatchCount limit_predict_batches = 1.0;

  /// Validates after so many training batches, or once their optimizer step has been taken.
  BatchCount val_check_interval = 1.0;
  /// If unset, val_check_interval counts batches across epochs.
  std::optional<int64_t> check_val_every_n_epoch = 1;
  int64_t num_sanity_val_steps = 2;  ///< -1 means all.

  int64_t accumulate_grad_batches = 1;
  double gradient_clip_val = 0;  ///< 0 turns clipping off.
  ClipAlgorithm gradient_clip_algorithm = ClipAlgorithm::kNorm;
  bool sync_batchnorm = false;

  /// Runs so many batches of each loop, with no logger, checkpoint or early stopping.
  int64_t fast_dev_run = 0;

  std::vector<CallbackPtr> callbacks;
  LoggerChoice logger = true;
  int64_t log_every_n_steps = 50;
  /// Each adds its callback with default options, unless `callbacks` has one.
  bool enable_checkpointing = true;
  bool enable_progress_bar = true;
  bool enable_model_summary = true;
  /// Holds logs, checkpoints and HPC snapshots. By default the working directory.
  std::filesystem::path default_root_dir;

  /// From on_train_start on, ranks with different data draw different random numbers, such as
  /// dropout masks. They follow from the seed, and leave the order of the samples as it is.
  bool seed_each_rank = false;

  /// How every checkpoint and snapshot is written.
  CheckpointOptions checkpoint;
};

}  // namespace lockstep
