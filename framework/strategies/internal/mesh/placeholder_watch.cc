#include "lockstep/framework/strategies/internal/mesh/placeholder_watch.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

PlaceholderWatch::PlaceholderWatch(std::string place, std::string cause)
    : place_(std::move(place)),
      cause_(std::move(cause)),
      watch_([this](const std::string& name, const at::Tensor& /*tensor*/, auto /*use*/) {
        if (used_.empty()) used_ = name;
      }) {}

template <typename Result>
Result PlaceholderWatch::run(const std::function<Result()>& step) {
  warn();
  try {
    return step();
  } catch (const c10::Error&) {
    refuse_if_used();  // An operator has choked on the NaN, or on the placeholder's strides.
    throw;
  }
}

at::Tensor PlaceholderWatch::training_step(const std::function<at::Tensor()>& step) {
  return run(step);
}

Batch PlaceholderWatch::evaluation_step(const std::function<Batch()>& step) {
  Batch outputs = run(step);
  refuse_if_used();
  return outputs;
}

void PlaceholderWatch::check(const at::Tensor& loss) {
  if (!used_.empty() && loss.defined() && loss.detach().isnan().item<bool>()) refuse_if_used();
  warn();
}

void PlaceholderWatch::refuse_if_used() const {
  if (used_.empty()) return;
  throw MisconfigurationError(
      fmt::format("The step uses {} outside {}, but {}", used_, place_, cause_));
}

void PlaceholderWatch::warn() {
  const std::string name = std::exchange(used_, {});
  if (name.empty() || std::exchange(warned_, true)) return;
  current_host().warn(
      {"parameter_elsewhere",
       fmt::format(
           "{} reads as NaN, and what is written to it is lost. It is used outside {}, but {}",
           name, place_, cause_)});
}

}  // namespace lockstep::internal
