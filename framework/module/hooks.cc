#include "lockstep/framework/module/hooks.h"

#include <ATen/ATen.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/metrics/internal/metric_access.h"
#include "lockstep/framework/module/internal/job_internals.h"
#include "lockstep/framework/module/module.h"

namespace lockstep {
namespace {

/// Throws MisconfigurationError if what is logged now would be lost.
internal::LogBook& logs_for(Job& job, const std::string& name) {
  internal::LogBook& logs = internal::internals_of(job).logs();
  if (job.phase() == Phase::kPredict) {
    throw MisconfigurationError("\"" + name + "\" is logged in predict, which keeps no logs.");
  }
  if (logs.closed) {
    throw MisconfigurationError("\"" + name +
                                "\" is logged after its loop has ended. Log it in the loop's "
                                "epoch-end hook, such as on_validation_epoch_end.");
  }
  return logs;
}

}  // namespace

Job& Hooks::job() const {
  if (job_ == nullptr) {
    throw Error("job() and log() work only while a Trainer is running this module or callback.");
  }
  return *job_;
}

void Hooks::log(const std::string& name, const at::Tensor& value, const LogOptions& options,
                CallSite site) const {
  logs_for(job(), name).log(name, value, options, job().data_communicator(), site);
}

void Hooks::log(const std::string& name, double value, const LogOptions& options,
                CallSite site) const {
  log(name, at::scalar_tensor(value, at::kDouble), options, site);
}

void Hooks::log(const std::string& name, const Accumulator& metric,
                const LogOptions& options) const {
  internal::LogBook& logs = logs_for(job(), name);
  logs.metrics.add(job().module(), internal::MetricAccess::original(metric),
                   {logs.context.evaluating, name, logs.context.key_suffix}, options);
}

}  // namespace lockstep
