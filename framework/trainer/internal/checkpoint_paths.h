// Which checkpoint a call starts from. Rank 0 looks, and tells the others.
#pragma once

#include <filesystem>

#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// For the job's current step.
std::filesystem::path hpc_snapshot_path(const Call& job);
bool is_hpc_snapshot(const std::filesystem::path& path);

/// Empty if `fit` starts afresh.
std::filesystem::path checkpoint_to_resume(Call& job, const std::filesystem::path& ckpt_path);

/// Resolves "best", "last" and "hpc". Throws MisconfigurationError if there is no such checkpoint.
std::filesystem::path checkpoint_to_evaluate(Call& job, const std::filesystem::path& ckpt_path);

}  // namespace lockstep::internal
