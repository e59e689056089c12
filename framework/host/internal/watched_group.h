// The process group of a real job: it notes its collectives for the TimeoutReporter, and ends its
// backend in good order.
#pragma once

#include <memory>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/host/internal/timeout_reporter.h"

namespace lockstep::internal {

/// Ends one backend, once. Left to its destructor, NCCL would cut off what is still queued.
class BackendCloser {
 public:
  BackendCloser(c10::intrusive_ptr<c10d::Backend> backend,
                std::shared_ptr<TimeoutReporter> reporter)
      : backend_(std::move(backend)), reporter_(std::move(reporter)) {}
  BackendCloser(const BackendCloser&) = delete;
  BackendCloser& operator=(const BackendCloser&) = delete;
  /// Closes it, unless somebody else still holds it.
  ~BackendCloser();

  /// After success, waits for what is queued. After a failure the other ranks may never take their
  /// part, so it aborts. What the backend throws is warned of.
  void close(bool failed);
  /// Aborts without waiting.
  void abort();

  const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }
  const std::shared_ptr<TimeoutReporter>& reporter() const { return reporter_; }

 private:
  void end_with(void (c10d::Backend::*method)());

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::shared_ptr<TimeoutReporter> reporter_;
  bool closed_ = false;
};

ProcessGroupPtr make_watched_group(std::shared_ptr<BackendCloser> closer,
                                   c10::intrusive_ptr<c10d::Store> store, bool is_subgroup);

}  // namespace lockstep::internal
