#include "lockstep/framework/checkpoint/internal/folder.h"

#include <algorithm>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"

namespace lockstep::internal {
namespace {

std::filesystem::path with_suffix(const std::filesystem::path& path, std::string_view suffix) {
  return path.string() + std::string(suffix);
}

bool is_of_checkpoint(const std::string& name) {
  return name.starts_with(kShardPrefix) || name.starts_with(kIndexName);
}

/// Removes what `path` has replaced, and keeps what others had put there, such as a config.json.
void remove_previous(FileSystem& files, const std::filesystem::path& path) {
  const std::filesystem::path previous = with_suffix(path, kPreviousSuffix);
  if (files.is_folder(previous) && files.is_folder(path)) {
    for (const std::string& name : files.list(previous)) {
      if (!is_of_checkpoint(name)) files.rename(previous / name, path / name);
    }
  }
  remove_leftover(files, previous);
}

}  // namespace

std::filesystem::path unfinished_folder(const std::filesystem::path& path) {
  return with_suffix(path, ".unfinished");
}

std::filesystem::path locate_checkpoint(FileSystem& files, const std::filesystem::path& path) {
  const std::filesystem::path previous = with_suffix(path, kPreviousSuffix);
  return !files.exists(path) && files.exists(previous) ? previous : path;
}

void require_replaceable(FileSystem& files, const std::filesystem::path& path) {
  if (!files.is_folder(path) || files.exists(path / kIndexName) || files.list(path).empty()) return;
  throw IoError(
      fmt::format("Cannot replace {}: it is a folder, and not a checkpoint.", path.string()));
}

void replace_checkpoint(FileSystem& files, const std::filesystem::path& path,
                        const std::function<void()>& put) {
  if (files.exists(path)) {
    remove_previous(files, path);
    files.rename(path, with_suffix(path, kPreviousSuffix));
  }
  put();
  remove_previous(files, path);
}

void remove_checkpoint(FileSystem& files, const std::filesystem::path& path) {
  if (!files.is_folder(path)) return files.remove(path);
  remove_previous(files, path);
  // A folder that is half gone must not be taken for a checkpoint.
  const std::filesystem::path going = with_suffix(path, ".removed");
  remove_leftover(files, going);
  files.rename(path, going);
  remove_leftover(files, going);
}

void remove_leftover(FileSystem& files, const std::filesystem::path& path) {
  if (!files.is_folder(path)) return files.remove(path);
  for (const std::string& name : files.list(path)) {
    if (is_of_checkpoint(name)) files.remove(path / name);
  }
  files.remove_folder(path);
}

}  // namespace lockstep::internal
