// Writes logged values to <save_dir>/<name>/version_<n>/metrics.csv.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/framework/loggers/logger.h"

namespace lockstep {

struct CsvLoggerOptions {
  std::filesystem::path save_dir;  ///< By default the Trainer's default_root_dir.
  std::string name = "lockstep_logs";
  /// Continues this version's file. By default the number after the highest that exists.
  std::optional<int64_t> version;
};

/// The columns are epoch, step and each key in the order of its first appearance. Each row is
/// written at once. A key that a spreadsheet would run as a formula gets a leading apostrophe.
class CsvLogger : public Logger {
 public:
  explicit CsvLogger(CsvLoggerOptions options = {}) : options_(std::move(options)) {}

  /// Unknown until it is opened, unless it was given.
  std::optional<int64_t> version() const { return options_.version; }

  std::filesystem::path open(const std::filesystem::path& default_root_dir) override;
  void reopen(const std::filesystem::path& folder) override;
  void log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) override;

 private:
  void rewrite(const std::vector<std::string>& new_columns);

  CsvLoggerOptions options_;
  std::filesystem::path file_;
  std::vector<std::string> columns_;  ///< Empty until the file has been written by this logger.
};

}  // namespace lockstep
