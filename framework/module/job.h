// The running job, as a module or a callback sees it through job().
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <source_location>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/module/log_options.h"
#include "lockstep/framework/optim/optimizers.h"
#include "lockstep/framework/plan/plan.h"

namespace lockstep {

class Module;

/// Which of the Trainer's methods was called.
enum class Stage { kFit, kValidate, kTest, kPredict };

/// Which loop is running.
enum class Phase { kTrain, kSanityCheck, kValidate, kTest, kPredict };

/// How far fitting has come. A checkpoint saves it.
struct Progress {
  int64_t epoch = 0;
  int64_t global_step = 0;    ///< Optimizer steps.
  int64_t batch = 0;          ///< Training batches finished in this epoch.
  int64_t total_batches = 0;  ///< Training batches finished in all.
  int64_t samples = 0;        ///< Of this epoch, on all ranks together.
  int64_t validations = 0;
  bool validation_due = false;
  bool data_finished = false;  ///< The last training batch of this epoch has run.
  /// Whether the epoch has run to its end. In on_train_epoch_end it is known only to callbacks that
  /// run after the module.
  bool epoch_finished = false;
};

/// Only the Trainer implements this.
class Job {
 public:
  virtual ~Job() = default;

  virtual const Plan& plan() const = 0;
  int global_rank() const { return plan().placement.rank; }
  int local_rank() const { return plan().placement.local_rank; }
  int node_rank() const { return plan().placement.node_rank; }
  int world_size() const { return plan().placement.world_size; }
  bool is_global_zero() const { return global_rank() == 0; }

  /// Works from the setup hook on.
  virtual const Communicator& communicator() const = 0;
  /// The ranks among which the data is divided: all, unless several work on the same batch.
  virtual const Communicator& data_communicator() const = 0;
  /// This rank's root device.
  virtual at::Device device() const = 0;

  virtual Module& module() const = 0;
  virtual const Optimizers& optimizers() const = 0;

  virtual Stage stage() const = 0;
  virtual Phase phase() const = 0;
  virtual const Progress& progress() const = 0;
  int64_t current_epoch() const { return progress().epoch; }
  int64_t global_step() const { return progress().global_step; }
  /// Which of several evaluation loaders is being read.
  virtual int dataloader_index() const = 0;
  /// This rank's batches from the current loader in this epoch. Unknown for a stream.
  virtual std::optional<int64_t> num_batches() const = 0;
  /// Whether this `fit` has validation data.
  virtual bool validates() const = 0;
  /// Whether `fit` is validating, with more of the epoch to train afterwards.
  bool validating_mid_epoch() const {
    return stage() == Stage::kFit && phase() == Phase::kValidate && !progress().data_finished;
  }

  /// Whether a rank whose training data has run out goes on stepping with the others.
  virtual bool joins_uneven_inputs() const = 0;

  /// The L2 norm of all optimizers' gradients, as one process would have it: whole under ZeRO and
  /// the pipeline, and without the loss scale. It is a float64 scalar that may be on the device.
  /// Every rank must call it, after a step's last backward pass, as in on_before_optimizer_step.
  virtual at::Tensor gradient_norm() = 0;

  /// The last value of each key. Reading starts no collective, but waits for the device.
  virtual LoggedValues callback_metrics() const = 0;
  virtual LoggedValues progress_bar_metrics() const = 0;
  /// The logger's folder, or else default_root_dir.
  virtual const std::filesystem::path& log_dir() const = 0;

  /// Any one rank may ask, and all stop at the same step: the current one, if asked before its
  /// backward pass or during validation. With several ranks a later request takes one step more.
  virtual void request_stop() = 0;

  /// Every rank must call it. Rank 0 writes, and if that fails, every rank throws IoError.
  virtual void save_checkpoint(const std::filesystem::path& path,
                               CallSite site = std::source_location::current()) = 0;
};

}  // namespace lockstep
