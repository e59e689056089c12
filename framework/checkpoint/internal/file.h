// Reading and writing checkpoint files, whatever they hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/state/state.h"

namespace lockstep::internal {

inline constexpr const char* kFormatKey = "lockstep_format";
inline constexpr int64_t kFormatVersion = 1;

/// Any PyTorch file that holds a dictionary, unless it is a checkpoint of a newer format.
State read_dictionary(const std::filesystem::path& path);

/// Runs `action`, and puts the file's name in front of any CheckpointError.
void naming_file(const std::filesystem::path& path, const std::function<void()>& action);

/// Runs `action` on rank 0 while the others wait. If it throws, every rank does.
void on_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                  const std::function<void()>& action);

}  // namespace lockstep::internal
