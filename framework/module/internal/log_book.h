// The values that a job has logged. Reading them is always local: collectives happen only in log()
// for a synced step value, and in finish_epoch().
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "lockstep/framework/module/internal/metric_log.h"
#include "lockstep/framework/module/internal/running_totals.h"

namespace lockstep::internal {

struct LoggedCall {
  std::string name;
  at::Tensor value;
  LogOptions options;
};

/// Where the loops stand, which decides the defaults of log().
struct LogContext {
  bool evaluating = false;
  bool ranks_may_sit_out = false;     ///< Of training batches, as under join_uneven_inputs.
  std::optional<int64_t> batch_size;  ///< Set during a batch.
  std::string key_suffix;             ///< Tells several loaders' values apart.
  /// Set while a batch runs in parts on several GPUs: the step values of its parts so far.
  RunningTotals* parts = nullptr;
  /// If set, calls of log() only go here, to be made later.
  std::vector<LoggedCall>* recording = nullptr;
};

class LogBook {
 public:
  struct Reading {
    double value = 0;
    int64_t serial = 0;  ///< Grows with every value logged, so that an old one can be recognized.
  };

  void log(const std::string& name, const at::Tensor& value, const LogOptions& options,
           const Communicator& ranks, CallSite site);

  /// Publishes the step values of a batch that ran in parts.
  void join_parts(const RunningTotals& parts, const Communicator& ranks);

  /// Reduces and publishes what the current loop has logged per epoch, and starts it afresh.
  /// Metric objects keep their states, for the epoch-end hooks, until `metrics` resets them.
  LoggedValues finish_epoch(const torch::nn::Module& module, const Communicator& ranks);

  std::optional<Reading> read(const std::string& key) const;
  LoggedValues all() const;
  LoggedValues for_progress_bar() const;
  /// The step or epoch values that the logger has not been given yet.
  LoggedValues take_for_logger(bool per_step);

  State state_dict() const;
  void load_state_dict(const State& state);
  /// All but the context.
  void forget_values();
  /// Lets go of all device memory.
  void move_to_cpu();

  LogContext context;
  bool closed = false;  ///< During the hooks that follow the last reduction of a loop.
  RunningTotals training;
  RunningTotals evaluation;
  MetricLog metrics;

 private:
  using Number = std::variant<double, at::Tensor>;
  struct Latest {
    mutable Number value;  ///< A tensor becomes a double when it is first read.
    int64_t serial = 0;
    bool prog_bar = false;
    bool per_step = false;
    bool unwritten = false;

    double read() const;
  };

  void publish(const std::string& key, const Number& value, const KeySettings& settings,
               bool per_step);

  std::map<std::string, Latest> latest_;
  int64_t serial_ = 0;
};

/// Records what is logged of a part of a batch. `logs` may be null.
class ScopedLogRecording {
 public:
  ScopedLogRecording(LogBook* logs, int64_t batch_size, std::vector<LoggedCall>& calls)
      : logs_(logs) {
    if (logs == nullptr) return;
    before_ = logs->context;
    logs->context.batch_size = batch_size;
    logs->context.recording = &calls;
  }
  ScopedLogRecording(const ScopedLogRecording&) = delete;
  ScopedLogRecording& operator=(const ScopedLogRecording&) = delete;
  ~ScopedLogRecording() {
    if (logs_ != nullptr) logs_->context = before_;
  }

 private:
  LogBook* logs_;
  LogContext before_;
};

}  // namespace lockstep::internal
