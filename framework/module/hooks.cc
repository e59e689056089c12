#include "lockstep/framework/module/hooks.h"

#include <ATen/ATen.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/metrics/accumulator.h"
#include "lockstep/framework/module/internal/log_book.h"
#include "lockstep/framework/module/module.h"

namespace lockstep {
namespace {

void refuse_if_lost(const Job& job, const internal::LogBook& logs, const std::string& name) {
  if (job.phase() == Phase::kPredict) {
    throw MisconfigurationError("\"" + name + "\" is logged in predict, which keeps no logs.");
  }
  if (logs.closed) {
    throw MisconfigurationError("\"" + name +
                                "\" is logged after its loop has ended. Log it in the loop's "
                                "epoch-end hook, such as on_validation_epoch_end.");
  }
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
  refuse_if_lost(job(), job().logs(), name);
  job().logs().log(name, value, options, job().data_communicator(), site);
}

void Hooks::log(const std::string& name, double value, const LogOptions& options,
                CallSite site) const {
  log(name, at::scalar_tensor(value, at::kDouble), options, site);
}

void Hooks::log(const std::string& name, const Accumulator& metric,
                const LogOptions& options) const {
  refuse_if_lost(job(), job().logs(), name);
  internal::LogBook& logs = job().logs();
  logs.metrics.add(job().module(), metric.original_ != nullptr ? *metric.original_ : metric,
                   {logs.context.evaluating, name, logs.context.key_suffix}, options);
}

}  // namespace lockstep
