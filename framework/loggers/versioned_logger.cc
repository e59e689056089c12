#include "lockstep/framework/loggers/versioned_logger.h"

#include <fmt/format.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kVersionPrefix = "version_";

std::optional<int> version_named(const std::string& name) {
  if (!name.starts_with(kVersionPrefix)) return std::nullopt;
  return internal::parse_integer(name.substr(kVersionPrefix.size()));
}

}  // namespace

std::filesystem::path VersionedLogger::root(const std::filesystem::path& default_root_dir) const {
  return (options_.save_dir.empty() ? default_root_dir : options_.save_dir) / options_.name;
}

void VersionedLogger::share_version(const std::vector<std::filesystem::path>& folders,
                                    const std::filesystem::path& default_root_dir) {
  for (const std::filesystem::path& folder : folders) {
    if (options_.version || folder != root(default_root_dir) / folder.filename()) continue;
    options_.version = version_named(folder.filename());
  }
}

std::filesystem::path VersionedLogger::open(const std::filesystem::path& default_root_dir) {
  FileSystem& files = current_host().files();
  if (!options_.version) {
    int64_t next = 0;
    for (const std::string& name : files.list(root(default_root_dir))) {
      next = std::max(next, int64_t{version_named(name).value_or(-1)} + 1);
    }
    options_.version = next;
  }
  auto folder = root(default_root_dir) / fmt::format("{}{}", kVersionPrefix, *options_.version);
  files.create_directories(folder);
  reopen(folder);
  return folder;
}

void VersionedLogger::reopen(const std::filesystem::path& folder) {
  options_.version =
      internal::parse_integer<int64_t>(folder.filename().string().substr(kVersionPrefix.size()));
}

}  // namespace lockstep
