// Stops fitting once a logged value has stopped improving.
#pragma once

#include <optional>

#include "lockstep/framework/callbacks/callback.h"
#include "lockstep/framework/module/monitor.h"
#include "lockstep/framework/optim/schedulers.h"

namespace lockstep {

struct EarlyStoppingOptions {
  std::string monitor = "val_loss";
  double min_delta = 0;  ///< A smaller change is no improvement.
  int64_t patience = 3;  ///< How many values in a row may fail to improve before it stops.
  Mode mode = Mode::kMin;
  bool check_finite = true;  ///< Stops at once on NaN or infinity.
};

/// Looks at each new value after an epoch, and after a validation in the middle of one.
class EarlyStopping : public Callback {
 public:
  explicit EarlyStopping(EarlyStoppingOptions options = {});

  std::optional<double> best_score() const { return best_; }
  int64_t wait_count() const { return wait_count_; }

  Turn turn() const override { return Turn::kAfterModule; }
  std::string state_key() const override { return "EarlyStopping{" + options_.monitor + "}"; }
  State state_dict() const override;
  void load_state_dict(const State& state) override;

  /// A run that was killed between the decision and its end stops as soon as it resumes.
  void on_train_start() override { stop_if_out_of_patience(); }
  void on_validation_end() override;
  void on_train_epoch_end() override;

 private:
  void check();
  void stop_if_out_of_patience();

  EarlyStoppingOptions options_;
  Monitor monitor_;
  std::optional<double> best_;
  int64_t wait_count_ = 0;
};

}  // namespace lockstep
