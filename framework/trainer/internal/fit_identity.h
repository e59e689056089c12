// Tells apart the fits that one program makes in one folder. A requeued job runs its program again
// from the start, and each fit must then find its own checkpoints and no other's.
#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include <torch/nn/module.h>

#include "lockstep/framework/collectives/label.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

class FitIdentity {
 public:
  /// Whose a checkpoint is.
  enum class Relation {
    kUnknown,  ///< It does not say.
    kSame,
    kEarlier,
    kLater,
    /// A later fit's by its number, but this one's by its traits: the program has left out what it
    /// had finished before.
    kMoved,
  };

  /// That of no fit.
  FitIdentity() = default;
  /// Of the fit that this thread is about to start.
  FitIdentity(const std::filesystem::path& root, const torch::nn::Module& module, CallSite site);
  static FitIdentity saved_in(const State& loops);

  /// How many fits the program has finished in this folder before.
  int64_t number() const { return std::max<int64_t>(std::ssize(fits_), 1) - 1; }
  Relation relation_to(const FitIdentity& saved) const;
  /// Whether both were seeded, and yet began with other weights.
  bool began_unlike(const FitIdentity& saved) const;
  void save(State& loops) const;

  /// The next fit in `root` follows this one.
  void finish(const std::filesystem::path& root) const;

  /// A snapshot that is saved between fits is meant for the next one, and for no later one.
  static void leave_snapshot(const std::filesystem::path& root);
  static bool may_take_left_snapshot(const std::filesystem::path& root);

 private:
  /// Digests of the call site, the parameters' shapes and their first values, and where those came
  /// from. Any of them may change between runs, with a new build or without a seed.
  enum Trait { kSite, kShapes, kValues, kSeeding, kCount };
  using Traits = std::array<int64_t, kCount>;
  struct History {
    std::vector<Traits> finished;
    bool snapshot_is_free = true;
  };
  static History& history_of(const std::filesystem::path& root);

  std::vector<Traits> fits_;  ///< The earlier ones, and then this one.
};

}  // namespace lockstep::internal
