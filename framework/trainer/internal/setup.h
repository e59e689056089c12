// What a Trainer has for as long as it lives: its options, the parts that they choose, and its
// connection to the other ranks.
#pragma once

#include <functional>
#include <optional>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/trainer/trainer_options.h"

namespace lockstep::internal {

class Setup {
 public:
  /// Starts nothing. Throws MisconfigurationError.
  explicit Setup(TrainerOptions given);

  const TrainerOptions& options() const { return options_; }
  const Plan& plan() const { return plan_; }
  Accelerator& accelerator() const { return *accelerator_; }
  Precision& precision() const { return *precision_; }
  Strategy& strategy() const { return *strategy_; }
  const std::filesystem::path& log_dir() const {
    return log_dirs_.empty() ? options_.default_root_dir : log_dirs_.front();
  }
  std::vector<Logger*> loggers() const;

  /// Before a call: another Trainer may have launched since the plan was made.
  void refresh_plan();
  /// The processes that a call must spawn and run in. None if it runs in this one.
  std::vector<Child> workers() const;
  /// In such a worker: runs `work` under the worker's own plan.
  void as_worker(const std::function<void()>& work);

  /// The first time, starts the other processes, meets them and opens the loggers.
  void connect();
  /// A Gloo group of all ranks, made on first use, for messages that must not wait for a GPU.
  const ProcessGroupPtr& side_group();

  /// One for each logger, once they have been opened, here or in a worker.
  const std::vector<std::filesystem::path>& log_dirs() const { return log_dirs_; }
  void adopt_log_dirs(std::vector<std::filesystem::path> folders);

 private:
  std::vector<Child> children_from(int local_rank) const;
  void open_loggers();

  TrainerOptions options_;
  std::shared_ptr<Accelerator> accelerator_;
  std::shared_ptr<Precision> precision_;
  std::shared_ptr<Strategy> strategy_;
  Plan plan_;
  bool connected_ = false;
  ProcessGroupPtr side_group_;
  std::vector<std::filesystem::path> log_dirs_;
};

}  // namespace lockstep::internal
