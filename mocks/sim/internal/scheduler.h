// Runs threads one at a time, in an order drawn from a seed, on a virtual clock.
//
// The task that holds the baton runs until it blocks, sleeps or yields. Whatever the tasks share
// therefore needs no lock, and a state in which none can run is known the moment it arises.
#pragma once

#include <sched.h>
#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "lockstep/framework/internal/digest.h"

namespace lockstep::test::internal {

using Time = std::chrono::nanoseconds;

/// Unwinds the stack of a killed task. Not a std::exception, so that user code lets it pass.
struct Killed {};

class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, 0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { sem_destroy(&semaphore_); }

  void release() { sem_post(&semaphore_); }
  void acquire();
  bool try_acquire_for(std::chrono::nanoseconds duration);

 private:
  sem_t semaphore_{};
};

/// To be called with each count of threads, as they are added.
void make_room_for_sleepers(size_t threads);

class Task {
 public:
  virtual ~Task() = default;

 private:
  friend class Scheduler;
  enum class State { kRunnable, kRunning, kBlocked, kSleeping, kDone };

  /// Must let no exception but Killed escape.
  virtual void run() = 0;
  /// Called as the task takes and gives up the baton.
  virtual void on_enter() = 0;
  virtual void on_leave() = 0;
  /// The task called std::terminate, and will never run again.
  virtual void on_terminate() = 0;
  virtual void on_kill() {}

  size_t id_ = 0;
  State state_ = State::kRunnable;
  bool killed_ = false;
  Time wake_time_{};
  Semaphore turn_;
  std::thread thread_;
  std::atomic<pthread_t> native_thread_{};
};

/// Every method but run() and finish() is for the task that holds the baton, or for the owner
/// between runs. One scheduler may exist at a time.
class Scheduler {
 public:
  enum class Stop {
    kIdle,      ///< Every task has ended or is blocked.
    kTimeout,   ///< A blocked task's deadline came before any sleeper's waking.
    kWatchdog,  ///< stuck() made no progress for too long in wall-clock time.
  };

  Scheduler(uint64_t seed, std::chrono::milliseconds watchdog);
  ~Scheduler();

  /// `task` must stay alive until finish() returns.
  void add(Task& task);
  /// Passes the baton until the tasks cannot go on.
  Stop run();
  /// Kills the remaining tasks, lets them unwind, and joins their threads.
  void finish();

  /// Frees the thread of a task that has ended.
  static void reap(Task& task);

  /// The task of the calling thread, or null.
  static Task* current();
  Task* stuck() const { return stuck_; }

  // These throw Killed in a killed task. If it is unwinding already, they return at once.
  void block(Time deadline);
  void sleep_for(Time duration);
  void yield();
  /// Whether the calling task may still have an effect.
  bool check_alive();

  /// Makes a blocked task runnable.
  void wake(Task& task);
  void kill(Task& task);

  Time now() const { return now_; }
  void spend(Time duration) { now_ += duration; }
  /// Calls `ring` between two turns once the clock gets there. An alarm keeps no job waiting, so a
  /// deadlock is still known at once.
  void set_alarm(Time time, std::function<void()> ring) { alarms_.emplace(time, std::move(ring)); }
  /// From now on sleepers stay asleep, so that a failed job stops where it stands.
  void stop_clock() { clock_stopped_ = true; }
  /// Tells the watchdog that the job is getting somewhere.
  void note_progress() { progress_.fetch_add(1, std::memory_order_relaxed); }

  /// `wait` is called whenever no task can run, before the clock moves on. It may block for the
  /// world outside, and wake tasks.
  void when_idle(std::function<void()> wait) { when_idle_ = std::move(wait); }

  lockstep::internal::Digest& trace() { return trace_; }

 private:
  void make_runnable(Task& task);
  /// Returns false if a deadline comes first.
  bool advance_clock();
  void release_what_is_due();
  Task* pick();
  void pin_to_this_core(pthread_t thread) const;
  void unpin() const;
  void hand_to(Task* next);
  void take_turn(Task& self);
  void pass_baton(Task& self);
  void run_thread(Task& self);
  void stop_stuck_task();
  [[noreturn]] static void on_terminate();

  std::mt19937_64 random_;
  const std::chrono::milliseconds watchdog_;
  std::vector<Task*> tasks_;
  std::vector<Task*> runnable_;
  std::set<std::pair<Time, size_t>> sleepers_;
  std::multiset<Time> deadlines_;
  std::multimap<Time, std::function<void()>> alarms_;
  Time now_{};
  bool clock_stopped_ = false;
  Stop stop_ = Stop::kIdle;
  Task* stuck_ = nullptr;
  lockstep::internal::Digest trace_;
  std::function<void()> when_idle_;

  cpu_set_t cores_{};  ///< Where the owner may run.
  Semaphore owners_turn_;
  std::atomic<Task*> holder_ = nullptr;
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<bool> tripped_ = false;
  std::exception_ptr start_failure_;
  std::terminate_handler previous_terminate_;
};

}  // namespace lockstep::test::internal
