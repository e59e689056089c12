// The side of a Job that the framework uses, and its users do not.
#pragma once

#include "lockstep/framework/module/internal/log_book.h"
#include "lockstep/framework/module/job.h"

namespace lockstep::internal {

class JobInternals : public Job {
 public:
  virtual LogBook& logs() = 0;
  virtual void manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) = 0;
  virtual void manual_step(torch::optim::Optimizer& optimizer) = 0;
};

/// Every Job is the Trainer's.
inline JobInternals& internals_of(Job& job) { return static_cast<JobInternals&>(job); }

}  // namespace lockstep::internal
