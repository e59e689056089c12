#include "lockstep/framework/callbacks/early_stopping.h"

#include <cmath>

#include "lockstep/framework/internal/require.h"

namespace lockstep {

EarlyStopping::EarlyStopping(EarlyStoppingOptions options)
    : options_(std::move(options)), monitor_(options_.monitor) {
  internal::require(options_.patience >= 0, "patience", options_.patience, "at least 0");
  internal::require(options_.min_delta >= 0, "min_delta", options_.min_delta, "at least 0");
}

State EarlyStopping::state_dict() const {
  State state;
  if (best_) state.set("best_score", *best_);
  state.set("wait_count", wait_count_);
  monitor_.save(state);
  return state;
}

void EarlyStopping::load_state_dict(const State& state) {
  best_.reset();
  if (state.contains("best_score")) best_ = state.get<double>("best_score");
  wait_count_ = state.get<int64_t>("wait_count");
  monitor_.load(state);
}

void EarlyStopping::on_validation_end() {
  if (job().validating_mid_epoch()) check();
}

void EarlyStopping::on_train_epoch_end() {
  if (job().progress().epoch_finished) check();
}

void EarlyStopping::check() {
  const std::optional<double> value = monitor_.fresh(job());
  if (!value) return;
  if (options_.check_finite && !std::isfinite(*value)) return job().request_stop();
  const double sign = options_.mode == Mode::kMin ? 1 : -1;
  if (best_ ? sign * (*best_ - *value) > options_.min_delta : !std::isnan(*value)) {
    best_ = value;
    wait_count_ = 0;
  } else {
    ++wait_count_;
  }
  stop_if_out_of_patience();
}

void EarlyStopping::stop_if_out_of_patience() {
  if (wait_count_ > 0 && wait_count_ >= options_.patience) job().request_stop();
}

}  // namespace lockstep
