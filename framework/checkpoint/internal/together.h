// Steps that all ranks take together, so that what fails on one fails on all.
#pragma once

#include <functional>

#include "lockstep/framework/checkpoint/internal/saved.h"
#include "lockstep/framework/collectives/communicator.h"

namespace lockstep::internal {

inline constexpr std::string_view kSavePurpose = "save_checkpoint";
inline constexpr std::string_view kLoadPurpose = "load_checkpoint";

/// If the ranks do not all see the same file, every rank throws CheckpointError.
Saved open_saved(const std::filesystem::path& path, const Communicator& ranks);

/// Runs `action` on rank 0 while the others wait. If it throws, every rank does.
void on_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                  const std::function<void()>& action);

/// The same, and every rank gets what `find` returns.
std::string from_rank_zero(const Communicator& ranks, std::string_view purpose, CallSite site,
                           const std::function<std::string()>& find);

/// Runs `action` on each rank. If it throws on any, all throw the error of the lowest such rank.
void on_every_rank(const Communicator& ranks, std::string_view purpose, CallSite site,
                   const std::function<void()>& action);

/// The exception that `action` throws, or null. One that is no std::exception passes.
std::exception_ptr failure_of(const std::function<void()>& action);

}  // namespace lockstep::internal
