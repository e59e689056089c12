// Says where each rank of a real job had got to, when a collective runs into its timeout.
//
// A collective only notes its name in memory. A rank that starts none for half of the timeout
// writes its last one to the store, from a thread of its own, so a healthy job sends nothing and a
// rank that is stuck outside any collective still answers. Only a rank whose own collective is
// unfinished speaks of a timeout.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "lockstep/framework/collectives/label.h"
#include "lockstep/framework/host/host.h"

namespace lockstep::internal {

class TimeoutReporter : public std::enable_shared_from_this<TimeoutReporter> {
 public:
  /// `store` is that of the job's whole group.
  TimeoutReporter(c10::intrusive_ptr<c10d::Store> store, int rank, int world_size,
                  std::chrono::milliseconds timeout);

  /// A group over `backend` whose collectives are noted here.
  ProcessGroupPtr watch(const c10::intrusive_ptr<c10d::Backend>& backend,
                        c10::intrusive_ptr<c10d::Store> store, bool is_subgroup);
  void note_step(int64_t step) { step_ = step; }

  /// For a rank that is failing: prints the table if it has waited in a collective until the
  /// timeout.
  void explain_failure();

 private:
  class WatchedGroup;
  using Clock = std::chrono::steady_clock;

  struct Position {
    const char* operation = nullptr;
    int64_t sequence = 0;  ///< 0 for send and recv.
    bool in_subgroup = false;
    std::string purpose;
    CallSite site;
    int64_t step = -1;
    Clock::time_point since = Clock::now();
  };

  void note(const char* operation, int64_t sequence, bool in_subgroup);
  void note_work(const c10::intrusive_ptr<c10d::Work>& work, bool of_nccl);
  void forget_finished_work();
  void keep_watch(const std::stop_token& stop);
  void publish(const Position& position);
  /// Of all ranks that ask about one standstill, the first prints.
  void print_table(std::string_view headline, bool only_if_apart);

  const c10::intrusive_ptr<c10d::Store> store_;
  const int rank_;
  const int world_size_;
  const std::chrono::milliseconds timeout_;
  std::atomic<int64_t> step_ = -1;
  std::mutex mutex_;
  std::condition_variable_any timer_;
  Position position_;
  /// Each tells whether a collective is done, oldest first.
  std::deque<std::function<bool()>> unfinished_;
  Clock::time_point overdue_since_;  ///< Of the last position in which this rank waited too long.
  std::jthread thread_;
};

}  // namespace lockstep::internal
