// Which checkpoint a call starts from. Rank 0 looks, and tells the others.
#pragma once

#include <filesystem>

#include "lockstep/framework/trainer/internal/running_job.h"

namespace lockstep::internal {

/// For the job's current step.
std::filesystem::path hpc_snapshot_path(const RunningJob& job);

/// Empty if `fit` starts afresh.
std::filesystem::path checkpoint_to_resume(RunningJob& job, const std::filesystem::path& ckpt_path);

/// Resolves "best" and "last". Throws MisconfigurationError if there is no such checkpoint.
std::filesystem::path checkpoint_to_evaluate(RunningJob& job,
                                             const std::filesystem::path& ckpt_path);

}  // namespace lockstep::internal
