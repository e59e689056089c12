// Where logged values go. The Trainer calls a logger on rank 0 only.
#pragma once

#include <cstdint>
#include <filesystem>

#include "lockstep/framework/module/log_options.h"

namespace lockstep {

class Logger {
 public:
  virtual ~Logger() = default;

  /// Called before anything is logged, and again by each later Trainer that uses this logger.
  /// Returns the run's folder, where checkpoints go too.
  virtual std::filesystem::path open(const std::filesystem::path& default_root_dir) {
    return default_root_dir;
  }

  /// Takes the place of open() when that has been called in another process, as under ddp_spawn.
  virtual void reopen(const std::filesystem::path& /*folder*/) {}

  virtual void log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) = 0;
};

}  // namespace lockstep
