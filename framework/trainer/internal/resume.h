// How a job takes up from a checkpoint.
#pragma once

#include <filesystem>

#include "lockstep/framework/checkpoint/internal/placed.h"
#include "lockstep/framework/trainer/internal/call.h"
#include "lockstep/framework/trainer/internal/optimizer_checks.h"

namespace lockstep::internal {

/// Restores a job in the steps that fitting needs.
class Resume {
 public:
  /// Changes nothing. Throws CheckpointError, naming the file, unless all of it fits the job's
  /// module and optimizers.
  Resume(Call& job, std::filesystem::path path, const std::vector<Repeats>& repeats);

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
  void restore_logs();

  Call& job_;
  std::filesystem::path path_;
  std::optional<CheckpointReader> reader_;
  State checkpoint_;
  Progress position_;
  std::vector<State> ranks_;
};

/// For validate, test and predict: the weights in anything that load_weights reads.
void load_weights(Call& job, const std::filesystem::path& path);

}  // namespace lockstep::internal
