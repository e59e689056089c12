// A guest's calls that are under way. Their inputs go to the supervisor, where the simulator does
// the arithmetic, and their outputs come back when some thread asks for news.
#pragma once

#include <map>
#include <set>

#include "lockstep/mocks/guests/internal/uplink.h"
#include "lockstep/mocks/internal/rank/call.h"

namespace lockstep::test::guests {

class RelayedCall;

class Relay {
 public:
  explicit Relay(Uplink& uplink) : uplink_(uplink) {}

  /// Holds the thread until no earlier call has yet to write to the tensors of this one, which are
  /// on the CPU. It needs a turn.
  void await_values(const internal::Call& call);
  /// `key` names the group. It needs a turn.
  std::shared_ptr<internal::PostedCall> post(int key, internal::Rules rules,
                                             const internal::Call& call,
                                             const internal::Request& request,
                                             std::chrono::milliseconds timeout);
  /// For when the process is ending, and LibTorch may be gone in part.
  void drop_outputs() { drops_outputs_ = true; }

 private:
  friend class RelayedCall;

  struct Waiter {
    const RelayedCall* call;
    bool only_to_connect;
    bool may_go_on() const;
  };

  void wait(const RelayedCall& call, const internal::Waiting& how);
  void poll(const RelayedCall& call);
  void collect(const message::Collect& question);
  bool whole_process_waits() const;

  Uplink& uplink_;
  std::map<int64_t, std::shared_ptr<RelayedCall>> under_way_;  ///< By id.
  std::map<uint64_t, Waiter> waiters_;                         ///< By thread.
  std::set<uint64_t> posters_;
  bool drops_outputs_ = false;
};

}  // namespace lockstep::test::guests
