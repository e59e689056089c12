// How ranks agree to stop. Any one may want to, or may have been signalled, and all must then leave
// the loop at the same step.
#pragma once

#include "lockstep/framework/trainer/internal/call.h"

namespace lockstep::internal {

/// Catches SIGUSR1 and SIGTERM while it lives. The votes of each step travel on a Gloo group of
/// their own, so that they overlap the backward pass and never make the host wait for a GPU.
class StopVote {
 public:
  explicit StopVote(Call& job);
  StopVote(const StopVote&) = delete;
  StopVote& operator=(const StopVote&) = delete;
  ~StopVote();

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

  Call& job_;
  Communicator ranks_;
  at::Tensor ballot_;
  c10::intrusive_ptr<c10d::Work> under_way_;
  int own_signal_ = 0;
  bool stop_ = false;
  int signal_ = 0;
};

}  // namespace lockstep::internal
