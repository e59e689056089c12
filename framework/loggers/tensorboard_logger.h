// Writes logged values as TensorBoard's scalars, in <save_dir>/<name>/version_<n>.
//
//   Trainer trainer({.logger = std::make_shared<TensorBoardLogger>()});
//   $ tensorboard --logdir lockstep_logs
#pragma once

#include "lockstep/framework/loggers/versioned_logger.h"

namespace lockstep {

using TensorBoardLoggerOptions = LogFolderOptions;

/// Each process that logs starts a file of its own, and writes each step's values at once. As in
/// Lightning, the epoch is one more value.
class TensorBoardLogger : public VersionedLogger {
 public:
  explicit TensorBoardLogger(TensorBoardLoggerOptions options = {})
      : VersionedLogger(std::move(options)) {}

  void reopen(const std::filesystem::path& folder) override;
  void log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) override;

 private:
  void start_file(double seconds);

  std::filesystem::path folder_;
  std::filesystem::path file_;  ///< Empty until something has been logged.
};

}  // namespace lockstep
