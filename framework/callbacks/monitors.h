// Callbacks that log something about the job before each training batch.
#pragma once

#include "lockstep/framework/callbacks/callback.h"

namespace lockstep {

/// Logs the rate that the batch will use, as "lr-Adam". A second Adam is "lr-Adam-1", and several
/// parameter groups are "lr-Adam/pg1" and so on.
class LearningRateMonitor : public Callback {
 public:
  void on_train_batch_start(const Batch& batch, int64_t index) override;
};

enum class GpuMemoryMode {
  kAll,     ///< "gpu_1_allocated_bytes" for each GPU of the job on rank 0's node.
  kMinMax,  ///< "min_gpu_allocated_bytes" and "max_gpu_allocated_bytes" over the whole job.
};

struct GpuMemoryProfileOptions {
  GpuMemoryMode mode = GpuMemoryMode::kAll;
  int64_t every_n_batches = 50;  ///< The ranks compare figures, which makes them wait.
};

/// Logs the bytes that tensors hold on the job's GPUs. No rank looks at a GPU that is not its own.
class GpuMemoryProfile : public Callback {
 public:
  explicit GpuMemoryProfile(GpuMemoryProfileOptions options = {});

  /// Throws MisconfigurationError on the CPU, and under join_uneven_inputs.
  void on_fit_start() override;
  void on_train_batch_start(const Batch& batch, int64_t index) override;

 private:
  GpuMemoryProfileOptions options_;
};

}  // namespace lockstep
