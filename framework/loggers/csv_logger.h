// Writes logged values to <save_dir>/<name>/version_<n>/metrics.csv.
#pragma once

#include <string>
#include <vector>

#include "lockstep/framework/loggers/versioned_logger.h"

namespace lockstep {

using CsvLoggerOptions = LogFolderOptions;

/// The columns are epoch, step and each key in the order of its first appearance. Each row is
/// written at once. A key that a spreadsheet would run as a formula gets a leading apostrophe.
class CsvLogger : public VersionedLogger {
 public:
  explicit CsvLogger(CsvLoggerOptions options = {}) : VersionedLogger(std::move(options)) {}

  void reopen(const std::filesystem::path& folder) override;
  void log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) override;

 private:
  void rewrite(const std::vector<std::string>& new_columns);

  std::filesystem::path file_;
  std::vector<std::string> columns_;  ///< Empty until the file has been written by this logger.
};

}  // namespace lockstep
