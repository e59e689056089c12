// Checkpoints of a module that a strategy has placed, in either format, with no Trainer. Every rank
// must make the same calls.
//
//   const Placed job{strategy, module, optimizers};
//   save_checkpoint(job, extras, {.path = path}, options, writer);
//   const State extras = load_checkpoint(job, path);
#pragma once

#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/checkpoint/internal/writer.h"
#include "lockstep/framework/strategies/strategy.h"

namespace lockstep::internal {

struct Placed {
  Strategy& strategy;
  const torch::nn::Module& module;
  std::vector<OptimizerPtr> optimizers;
};

struct SaveSteps {
  /// May add to the checkpoint. It sees weights and optimizers only in the single format.
  std::function<void(State&)> amend;
  /// Whether `amend`, or the strategy, reads those tensors. Otherwise they are fetched one by one.
  bool needs_tensors = false;
};

/// Rank 0's `extras` are saved beside the weights and optimizers. If they have the optimizers'
/// whole states already, those are taken.
void save_checkpoint(const Placed& job, const State& extras, SaveRequest request,
                     const CheckpointOptions& options, CheckpointWriter& writer,
                     const SaveSteps& steps = {});

/// Whole on rank 0.
std::vector<State> whole_optimizer_states(const Placed& job);

/// Loads in steps. The check_ methods change nothing, and throw CheckpointError, naming the file,
/// on every rank unless it fits and is whole.
class CheckpointReader {
 public:
  /// With `whole`, the contents of a single file have every tensor, and it is from them that the
  /// weights and optimizers are loaded. Otherwise a rank reads only its own parts.
  CheckpointReader(Placed job, const std::filesystem::path& path, bool whole = false);

  const Saved& saved() const { return saved_; }
  /// What a checkpoint holds beside its weights and optimizers, or with `whole` all of it.
  State contents() const { return saved_.shown(contents_); }

  LoadReport check_weights(const LoadOptions& options);
  /// `repeats` says for each optimizer which of its saved parameters it no longer lists.
  void check_optimizers(const std::vector<std::vector<bool>>& repeats = {});

  // Each comes after its check.
  void load_weights();
  /// The strategy must have wrapped them.
  void load_optimizers();

 private:
  void together(const std::function<void()>& action) const;
  std::vector<std::vector<int64_t>> whole_shapes(const torch::optim::Optimizer& optimizer) const;
  void load_optimizer(torch::optim::Optimizer& optimizer, const State& state) const;

  Placed job_;
  std::filesystem::path path_;
  Saved saved_;
  bool whole_;
  State contents_;
  LoadOptions options_;
  WeightsMatch match_;
  std::vector<State> optimizers_;
};

/// Loads the weights and the optimizers, and returns the rest.
State load_checkpoint(const Placed& job, const std::filesystem::path& path);

/// As the public load_weights does.
LoadReport load_weights(const Placed& job, const std::filesystem::path& path,
                        const LoadOptions& options);

}  // namespace lockstep::internal
