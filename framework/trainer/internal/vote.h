// How ranks agree to stop. Any one may want to, or may have been signalled, and all must then leave
// the loop at the same step.
#pragma once

#include "lockstep/framework/collectives/communicator.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

/// Catches SIGUSR1 and SIGTERM while it lives. The votes of each step travel on a Gloo group of
/// their own, so that they overlap the backward pass and never make the host wait for a GPU.
class Vote {
 public:
  /// `side_group` is made on first use, and is kept by the caller for later votes.
  Vote(Communicator ranks, ProcessGroupPtr& side_group);
  Vote(const Vote&) = delete;
  Vote& operator=(const Vote&) = delete;
  ~Vote();

  void request_stop() { wants_stop_ = true; }

  /// Sends this rank's wishes, unless they are under way already.
  void post();
  /// Waits for everyone's.
  void collect();
  /// Both at once, on the job's own group.
  void agree();

  bool stop() const { return stop_; }
  /// 0 if no rank has had one.
  int signal() const { return signal_; }

  /// Whether any rank says yes.
  bool any(bool yes, std::string_view purpose);

 private:
  c10::intrusive_ptr<c10d::Work> start_maximum(const at::Tensor& numbers, std::string_view purpose);
  int own_signal();

  Communicator ranks_;
  ProcessGroupPtr& side_group_;
  at::Tensor ballot_;
  c10::intrusive_ptr<c10d::Work> under_way_;
  bool wants_stop_ = false;
  int own_signal_ = 0;
  bool stop_ = false;
  int signal_ = 0;
};

}  // namespace lockstep::internal
