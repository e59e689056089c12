#include "lockstep/framework/module/hooks.h"

#include <ATen/ATen.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/module/internal/log_book.h"

namespace lockstep {

Job& Hooks::job() const {
  if (job_ == nullptr) {
    throw Error("job() and log() work only while a Trainer is running this module or callback.");
  }
  return *job_;
}

void Hooks::log(const std::string& name, const at::Tensor& value, const LogOptions& options,
                CallSite site) const {
  if (job().phase() == Phase::kPredict) {
    throw MisconfigurationError("\"" + name + "\" is logged in predict, which keeps no logs.");
  }
  job().logs().log(name, value, options, job().data_communicator(), site);
}

void Hooks::log(const std::string& name, double value, const LogOptions& options,
                CallSite site) const {
  log(name, at::scalar_tensor(value, at::kDouble), options, site);
}

}  // namespace lockstep
