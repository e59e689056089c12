// What a checkpoint of a job holds, and how a job takes up from one. docs/checkpoints.md has the
// format.
#pragma once

#include <filesystem>

#include "lockstep/framework/trainer/internal/running_job.h"

namespace lockstep::internal {

/// A checkpoint without its weights, and before any hook has seen it. Every rank must call it, and
/// only rank 0's result is whole.
State gather_job_state(RunningJob& job, CallSite site);

/// What passes from a caller to its spawned workers and back: weights, generator, position, logged
/// values, and the states of the callbacks and the precision. Neither starts a collective.
State make_handover(RunningJob& job);
void load_handover(RunningJob& job, const State& handover);

/// Every rank must call it.
void write_checkpoint(RunningJob& job, const std::filesystem::path& path, CallSite site);

/// Restores a job in the steps that fitting needs.
class Resume {
 public:
  /// Changes nothing. Throws CheckpointError, naming the file, unless all of it fits the job's
  /// module and optimizers.
  Resume(RunningJob& job, std::filesystem::path path);

  /// Before the strategy wraps the module.
  void restore_weights();
  /// After it has: optimizers, schedulers, precision, callbacks, logs and position.
  void restore_the_rest();
  /// Last, so that nothing that a hook draws can shift them.
  void restore_generators();
  /// Moves the position if the global batch has changed, and says so.
  void fit_position_to(const DataLoader& loader);

 private:
  void check();

  RunningJob& job_;
  std::filesystem::path path_;
  State checkpoint_;
  Progress position_;
  std::vector<State> ranks_;
};

/// For validate, test and predict: a checkpoint's weights, or a plain dictionary of them.
void load_weights(RunningJob& job, const std::filesystem::path& path);

}  // namespace lockstep::internal
