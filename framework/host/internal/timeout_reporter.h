// Says where each rank of a real job had got to, and has each leave its dumps, when a collective
// runs into its timeout or fails.
//
// A collective only notes its name in memory. A rank that stands still for half of the timeout
// writes where to the store, from a thread of its own, so a healthy job sends nothing and a rank
// that is stuck outside any collective still answers. Only a rank whose own collective is
// unfinished speaks of a timeout.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "lockstep/framework/host/internal/call_log.h"
#include "lockstep/framework/host/internal/flight_recorder.h"

namespace lockstep::internal {

class TimeoutReporter {
 public:
  /// `store` is that of the job's whole group.
  TimeoutReporter(c10d::Store& store, int rank, int world_size, std::chrono::milliseconds timeout);

  CallLog& calls() { return calls_; }
  FlightRecorder& recorder() { return recorder_; }

  /// This rank, or one of its collectives, has failed. Any thread may call it.
  void note_failure();
  /// Whether it has started no collective since then.
  bool has_failed() { return failed_at_ == calls_.standing().calls_started; }
  /// Gives NCCL's calls a few seconds to finish, and returns whether they have.
  bool await_nccl();

 private:
  using Clock = CallLog::Clock;

  void keep_watch(const std::stop_token& stop);
  void look(const CallLog::Standing& standing);
  /// Does nothing once the store has gone with rank 0.
  void with_store(const std::function<void()>& action);
  /// Of all ranks that ask about one standstill, the first prints.
  void print_table();
  void advise_once();
  [[noreturn]] void give_up(const CallLog::Standing& standing);

  /// A connection of its own, since the job's is taken for as long as the job waits on it.
  c10::intrusive_ptr<c10d::Store> store_;
  const int rank_;
  const int world_size_;
  const std::chrono::milliseconds timeout_;
  CallLog calls_;
  FlightRecorder recorder_;
  std::atomic<int64_t> failed_at_ = -1;
  std::atomic<bool> advised_ = false;
  int64_t published_ = -1;  ///< The id of a call, as is the next.
  int64_t overdue_ = -1;
  int64_t alarms_heard_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep::internal
