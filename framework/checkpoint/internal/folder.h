// Putting a checkpoint in its place, and taking it away, so that a kill at any point leaves a whole
// one. A folder cannot replace another in one step, so the old one first becomes NAME.previous, and
// stands for NAME until that exists again.
#pragma once

#include "lockstep/framework/host/file_system.h"

namespace lockstep::internal {

/// Its presence makes a folder a sharded checkpoint.
inline constexpr const char* kIndexName = "index.pt";
inline constexpr std::string_view kShardPrefix = "shard-";
inline constexpr std::string_view kPreviousSuffix = ".previous";

/// Where a sharded checkpoint is until all ranks have finished.
std::filesystem::path unfinished_folder(const std::filesystem::path& path);

/// `path`, or the checkpoint that was making way for it when its job was killed.
std::filesystem::path locate_checkpoint(FileSystem& files, const std::filesystem::path& path);

/// Throws IoError if `path` is a folder of other things.
void require_replaceable(FileSystem& files, const std::filesystem::path& path);

/// Calls `put`, which makes a checkpoint at `path`, with any that is there out of the way.
void replace_checkpoint(FileSystem& files, const std::filesystem::path& path,
                        const std::function<void()>& put);

/// A file or a folder, if there is one. Files that others have put in the folder stay.
void remove_checkpoint(FileSystem& files, const std::filesystem::path& path);

/// The same for what counts as no checkpoint anyway, and so may go in any order.
void remove_leftover(FileSystem& files, const std::filesystem::path& path);

}  // namespace lockstep::internal
