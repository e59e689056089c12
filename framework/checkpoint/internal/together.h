// Reading and writing checkpoint files, whatever they hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/internal/deferred.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

inline constexpr const char* kFormatKey = "lockstep_format";
inline constexpr int64_t kFormatVersion = 1;
inline constexpr std::string_view kSavePurpose = "save_checkpoint";

/// Any PyTorch file that holds a dictionary, unless it is a checkpoint of a newer format.
State read_dictionary(const std::filesystem::path& path);

/// The same, on every rank. If they do not all see the same file, every rank throws
/// CheckpointError.
State read_dictionary(const std::filesystem::path& path, const Communicator& ranks);

/// Every rank must call it, with the same `deferred` tensors. Rank 0 writes if it `may_write`, and
/// if that fails, every rank throws.
void write_dictionary(const std::filesystem::path& path, const State& contents,
                      DeferredTensors& deferred, const Communicator& ranks, bool may_write,
                      CallSite site);

/// Runs `action`, and puts the file's name in front of any CheckpointError that names none.
void naming_file(const std::filesystem::path& path, const std::function<void()>& action);

/// Runs `action` on rank 0 while the others wait. If it throws, every rank does.
void on_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                  const std::function<void()>& action);

}  // namespace lockstep::internal
