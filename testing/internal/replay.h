// Records what the ranks of a job trained on, and gives it to one process.
#pragma once

#include <map>
#include <set>
#include <string>

#include "lockstep/framework/trainer/trainer.h"

namespace lockstep::test::internal {

struct Recording {
  /// By epoch, place in the epoch, and rank.
  std::map<int64_t, std::map<int64_t, std::map<int, Batch>>> batches;
  int data_ranks = 1;
  int64_t accumulation = 1;
  bool syncs_batch_norm = false;
  PrecisionKind precision = PrecisionKind::kFloat32;
  std::map<int64_t, double> loss_scales;  ///< By step.
  /// Those that no overflow skipped: the step, and the optimizer's place among those of that step.
  std::set<std::pair<int64_t, int64_t>> updates;
};

/// For each rank's Trainer. The ranks must share memory.
CallbackPtr record_into(Recording& recording);

/// What happened to one parameter or buffer in the single process. Tensors are float64.
struct TensorHistory {
  bool is_buffer = false;
  at::Tensor before_last_step;
  double squared_steps = 0;  ///< The sum over all steps of the squares of its changes.
  at::Tensor gradient_size;  ///< The sum of its gradients' absolute values, if it had any.
};

struct History {
  std::map<std::string, TensorHistory> tensors;
  bool drew_random_numbers = false;
};

enum class Feeding {
  kWhole,         ///< All batches of an optimizer step, from all ranks, as one.
  kAccumulated,   ///< Only the ranks' batches are joined, and the process accumulates as they did.
  kRankZeroLast,  ///< As kWhole, but the last step has only rank 0's batches.
};

/// Turns the options of the recorded job into those of the single process.
void replay(const Recording& recording, Feeding feeding, History& history, TrainerOptions& trainer,
            FitOptions& inputs);

}  // namespace lockstep::test::internal
