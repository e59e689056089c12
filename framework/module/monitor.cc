#include "lockstep/framework/module/monitor.h"

#include <cmath>
#include <limits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/module/internal/job_internals.h"

namespace lockstep {

std::optional<double> Monitor::latest(Job& job) {
  constexpr double kAbsent = -std::numeric_limits<double>::infinity();
  const auto own = internal::internals_of(job).logs().read(key_);
  const bool number = own && !std::isnan(own->value);
  const bool speaks = own && job.is_global_zero();
  // One maximum carries rank 0's reading to all, and the range of everyone's.
  const std::vector<double> agreed = job.communicator().reduce_numbers(
      {speaks ? static_cast<double>(own->serial) : 0, speaks && !number ? 1.0 : 0.0,
       speaks && number ? own->value : kAbsent, number ? own->value : kAbsent,
       number ? -own->value : kAbsent},
      Communicator::Op::MAX, "monitored key " + key_);
  const auto serial = static_cast<int64_t>(agreed[0]);
  const double highest = agreed[3];
  const double lowest = -agreed[4];

  if (serial == 0) {
    const Progress& progress = job.progress();
    if (!progress.epoch_finished || (job.validates() && progress.validations == 0)) {
      return std::nullopt;
    }
    std::vector<std::string> keys;
    for (const auto& [key, value] : job.callback_metrics()) keys.push_back(key);
    throw MisconfigurationError(fmt::format(
        "\"{}\" is monitored, but has not been logged. The logged keys are {}.", key_, keys));
  }
  if (lowest < highest && !std::exchange(warned_, true) && job.is_global_zero()) {
    current_host().warn(
        {"monitor_differs",
         fmt::format("The monitored key \"{}\" differs across ranks, from {} to {}, and rank 0's "
                     "value decides. Log it per epoch or with sync_dist.",
                     key_, lowest, highest)});
  }
  last_serial_ = serial;
  return agreed[1] > 0 ? std::nan("") : agreed[2];
}

std::optional<double> Monitor::fresh(Job& job) {
  const int64_t seen = last_serial_;
  const std::optional<double> value = latest(job);
  return last_serial_ != seen ? value : std::nullopt;
}

void Monitor::save(State& state) const { state.set("monitor_serial", last_serial_); }

void Monitor::load(const State& state) { last_serial_ = state.get<int64_t>("monitor_serial"); }

}  // namespace lockstep
