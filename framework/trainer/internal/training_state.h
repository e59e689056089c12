// What fitting has achieved. It lasts from one call to the next, and with the weights and the
// callbacks' own states it is what a checkpoint saves.
#pragma once

#include <optional>
#include <string>

#include "lockstep/framework/module/internal/log_book.h"
#include "lockstep/framework/module/job.h"
#include "lockstep/framework/trainer/internal/fit_identity.h"

namespace lockstep::internal {

/// What the latest `fit` was given.
struct FitRecord {
  FitIdentity identity;
  std::string ckpt_path;
  std::optional<int64_t> batch_size;
  bool validates = false;
};

struct TrainingState {
  FitRecord fit;
  Progress position;
  Optimizers optimizers;
  LogBook logs;
  bool stop_requested = false;  ///< By this rank.
  /// In the caller of spawned workers, which has no optimizers: the checkpoint that the last of
  /// them to fit would have saved, without its weights.
  std::optional<State> from_workers;
};

}  // namespace lockstep::internal
