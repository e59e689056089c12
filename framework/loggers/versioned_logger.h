// A logger that gives each run a folder: <save_dir>/<name>/version_<n>.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/loggers/logger.h"

namespace lockstep {

namespace internal {
class Setup;
}

struct LogFolderOptions {
  std::filesystem::path save_dir;  ///< By default the Trainer's default_root_dir.
  std::string name = "lockstep_logs";
  /// Continues this version. By default the number after the highest that exists.
  std::optional<int64_t> version;
};

class VersionedLogger : public Logger {
 public:
  explicit VersionedLogger(LogFolderOptions options) : options_(std::move(options)) {}

  /// Unknown until it is opened, unless it was given.
  std::optional<int64_t> version() const { return options_.version; }

  /// Makes the folder, and calls reopen() with it.
  std::filesystem::path open(const std::filesystem::path& default_root_dir) override;
  void reopen(const std::filesystem::path& folder) override;

 private:
  friend class internal::Setup;

  /// Unless it has a version, takes that of one of the `folders` of a run's other loggers, if that
  /// is under the same name.
  void share_version(const std::vector<std::filesystem::path>& folders,
                     const std::filesystem::path& default_root_dir);
  std::filesystem::path root(const std::filesystem::path& default_root_dir) const;

  LogFolderOptions options_;
};

}  // namespace lockstep
