// The collectives that a process has started and that have not finished. Under NCCL the host runs
// ahead, so the one that is stuck is the oldest of these, and may be far from the last.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <string>

#include "lockstep/framework/collectives/label.h"

namespace lockstep::internal {

/// Any thread may call these.
class CallLog {
 public:
  using Clock = std::chrono::steady_clock;

  struct Call {
    /// "all_reduce #12 (gradients, step 3) at train.cc:41".
    std::string describe() const;

    const char* operation = "no collective";
    int64_t sequence = 0;  ///< In its group. 0 for send and recv.
    bool in_subgroup = false;
    bool on_nccl = false;
    /// Calls with the same one finish in order. Null for a call that has no place in any order.
    const void* queue = nullptr;

    // start() fills in the rest.
    int64_t id = 0;  ///< Counts from 1, over all groups.
    std::string purpose;
    CallSite site;
    int64_t step = -1;
    Clock::time_point since = Clock::now();
  };

  struct Standing {
    Call call;  ///< The oldest that is unfinished, or else the last.
    bool unfinished = false;
    bool unfinished_on_nccl = false;  ///< This or any later one.
    /// Since when the host has been inside one of NCCL's methods, if it is.
    Clock::time_point inside_nccl_since = Clock::time_point::max();
    int64_t calls_started = 0;
  };

  void note_step(int64_t step) { step_ = step; }

  /// The backend is about to be called, under the current label. Returns the call's id.
  int64_t start(Call call);
  /// The backend has returned. Without `is_done`, the call counts as finished.
  void queued(int64_t id, std::function<bool()> is_done);

  Standing standing();

 private:
  struct Entry {
    Call call;
    std::function<bool()> is_done;  ///< Empty until the backend has returned.
  };

  void forget_finished();

  std::atomic<int64_t> step_ = -1;
  std::mutex mutex_;
  Call last_;
  std::list<Entry> unfinished_;  ///< Oldest first.
};

}  // namespace lockstep::internal
