#include "lockstep/mocks/sim/internal/scheduler.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <ctime>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/mocks/sim/internal/thread_stopper.h"

namespace lockstep::test::internal {
namespace {

thread_local Task* thread_task = nullptr;
std::atomic<Scheduler*> active_scheduler = nullptr;

}  // namespace

// Newer Linux kernels size a process's table of sleeping threads by its cores, so each hand-off
// would search a share of all ranks. Older ones refuse the request, which does no harm.
void make_room_for_sleepers(size_t threads) {
  constexpr int kFutexHash = 78;  // PR_FUTEX_HASH
  constexpr size_t kSetSlots = 1;
  if (threads >= 1024 && std::has_single_bit(threads)) {
    ::prctl(kFutexHash, kSetSlots, threads, size_t{0}, size_t{0});
  }
}

void Semaphore::acquire() {
  while (sem_wait(&semaphore_) != 0) {
  }
}

bool Semaphore::try_acquire_for(std::chrono::nanoseconds duration) {
  const auto until = (std::chrono::steady_clock::now().time_since_epoch() + duration).count();
  const timespec deadline{.tv_sec = until / std::nano::den, .tv_nsec = until % std::nano::den};
  while (sem_clockwait(&semaphore_, CLOCK_MONOTONIC, &deadline) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

Scheduler::Scheduler(uint64_t seed, std::chrono::milliseconds watchdog)
    : random_(seed), watchdog_(watchdog) {
  Scheduler* none = nullptr;
  if (!active_scheduler.compare_exchange_strong(none, this)) {
    throw Error("A simulation is running already. A process can run one at a time.");
  }
  ::sched_getaffinity(0, sizeof cores_, &cores_);
  previous_terminate_ = std::set_terminate(&Scheduler::on_terminate);
}

Scheduler::~Scheduler() {
  std::set_terminate(previous_terminate_);
  active_scheduler = nullptr;
}

Task* Scheduler::current() { return thread_task; }

void Scheduler::add(Task& task) {
  task.id_ = tasks_.size();
  tasks_.push_back(&task);
  make_room_for_sleepers(tasks_.size());
  make_runnable(task);
}

Scheduler::Stop Scheduler::run() {
  stop_ = Stop::kIdle;
  tripped_ = false;
  hand_to(pick());
  unpin();
  // Looking several times per period bounds how late a stuck task is noticed.
  constexpr int kLooks = 4;
  uint64_t seen = progress_;
  for (int quiet = 0; !owners_turn_.try_acquire_for(Time(watchdog_) / kLooks);) {
    const uint64_t progress = progress_;
    quiet = progress == std::exchange(seen, progress) ? quiet + 1 : 0;
    if (quiet == kLooks) {
      stop_stuck_task();
      break;
    }
  }
  if (start_failure_) std::rethrow_exception(std::exchange(start_failure_, nullptr));
  return stop_;
}

void Scheduler::stop_stuck_task() {
  // A task that still calls the scheduler sees this and stops by itself. Any other is stopped.
  tripped_ = true;
  ThreadStopper stopper;
  while (!owners_turn_.try_acquire_for(std::chrono::microseconds(200))) {
    Task* holder = holder_;
    if (holder != nullptr && stopper.try_stop(holder->native_thread_)) {
      holder->on_leave();
      holder->state_ = Task::State::kDone;
      holder->thread_.detach();
      stuck_ = holder;
      stop_ = Stop::kWatchdog;
      return;
    }
  }
}

void Scheduler::finish() {
  for (Task* task : tasks_) kill(*task);
  while (!runnable_.empty()) run();
  for (Task* task : tasks_) {
    if (task->thread_.joinable()) task->thread_.join();
  }
}

void Scheduler::reap(Task& task) {
  if (task.state_ == Task::State::kDone && task.thread_.joinable()) task.thread_.join();
}

bool Scheduler::check_alive() {
  if (!thread_task->killed_) return true;
  if (std::uncaught_exceptions() == 0) throw Killed();
  return false;
}

void Scheduler::block(Time deadline) {
  if (!check_alive()) return;
  note_progress();
  const auto entry = deadlines_.insert(deadline);
  thread_task->state_ = Task::State::kBlocked;
  pass_baton(*thread_task);
  deadlines_.erase(entry);
  check_alive();
}

void Scheduler::sleep_for(Time duration) {
  if (!check_alive()) return;
  Task& self = *thread_task;
  self.state_ = Task::State::kSleeping;
  self.wake_time_ = now_ + std::clamp(duration, Time(0), (Time::max() - now_) / 2);
  sleepers_.emplace(self.wake_time_, self.id_);
  pass_baton(self);
  check_alive();
}

void Scheduler::yield() {
  if (!check_alive()) return;
  make_runnable(*thread_task);
  pass_baton(*thread_task);
  check_alive();
}

void Scheduler::wake(Task& task) {
  if (task.state_ == Task::State::kBlocked) make_runnable(task);
}

void Scheduler::kill(Task& task) {
  task.killed_ = true;
  task.on_kill();
  if (task.state_ == Task::State::kSleeping) {
    sleepers_.erase({task.wake_time_, task.id_});
    make_runnable(task);
  }
  wake(task);
}

void Scheduler::make_runnable(Task& task) {
  task.state_ = Task::State::kRunnable;
  runnable_.push_back(&task);
}

bool Scheduler::advance_clock() {
  Time next = sleepers_.begin()->first;
  if (!alarms_.empty()) next = std::min(next, alarms_.begin()->first);
  const bool times_out = !deadlines_.empty() && *deadlines_.begin() < next;
  now_ = std::max(now_, times_out ? *deadlines_.begin() : next);
  return !times_out;
}

void Scheduler::release_what_is_due() {
  while (!alarms_.empty() && alarms_.begin()->first <= now_) {
    alarms_.extract(alarms_.begin()).mapped()();
  }
  while (!sleepers_.empty() && sleepers_.begin()->first <= now_) {
    make_runnable(*tasks_[sleepers_.extract(sleepers_.begin()).value().second]);
  }
}

Task* Scheduler::pick() {
  release_what_is_due();
  if (runnable_.empty() && when_idle_) when_idle_();
  while (runnable_.empty() && !sleepers_.empty() && !clock_stopped_) {
    if (!advance_clock()) {
      stop_ = Stop::kTimeout;
      return nullptr;
    }
    release_what_is_due();
  }
  if (runnable_.empty()) return nullptr;
  // Not uniform_int_distribution, whose results differ between standard libraries.
  std::swap(runnable_[random_() % runnable_.size()], runnable_.back());
  Task* next = runnable_.back();
  runnable_.pop_back();
  next->state_ = Task::State::kRunning;
  trace_.add(next->id_);
  return next;
}

// The kernel would wake a thread on an idle core, whose caches are cold: a small step then takes
// half as long again. The thread lifts this once awake, so that the kernel can still balance its
// load, and no thread or process that a rank starts inherits it.
void Scheduler::pin_to_this_core(pthread_t thread) const {
  if (CPU_COUNT(&cores_) == 1) return;
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(::sched_getcpu(), &here);
  ::pthread_setaffinity_np(thread, sizeof here, &here);
}

void Scheduler::unpin() const {
  if (CPU_COUNT(&cores_) > 1) ::sched_setaffinity(0, sizeof cores_, &cores_);
}

void Scheduler::hand_to(Task* next) {
  while (next != nullptr && !next->thread_.joinable()) {
    try {
      if (!next->killed_) {
        // The new thread inherits this. Moving it once it runs would cost as much as a step.
        pin_to_this_core(::pthread_self());
        next->thread_ = std::thread([this, next] { run_thread(*next); });
        next->native_thread_ = next->thread_.native_handle();
        break;
      }
      next->state_ = Task::State::kDone;
      next = pick();
    } catch (const std::system_error& error) {
      next->state_ = Task::State::kDone;
      start_failure_ = std::make_exception_ptr(Error(
          fmt::format("This machine cannot start a thread for each of {} simulated processes: {}.",
                      tasks_.size(), error.what())));
      next = nullptr;
    }
  }
  holder_ = next;
  if (next != nullptr) pin_to_this_core(next->native_thread_);
  (next != nullptr ? next->turn_ : owners_turn_).release();
}

void Scheduler::take_turn(Task& self) {
  self.turn_.acquire();
  unpin();
  self.on_enter();
}

void Scheduler::pass_baton(Task& self) {
  const ThreadStopper::Exemption exemption;
  Task* next = nullptr;
  if (tripped_) {
    stuck_ = &self;
    stop_ = Stop::kWatchdog;
  } else {
    next = pick();
  }
  if (next == &self) return;
  const bool done = self.state_ == Task::State::kDone;
  self.on_leave();
  hand_to(next);
  if (done) return;
  take_turn(self);
}

void Scheduler::run_thread(Task& self) {
  thread_task = &self;
  take_turn(self);
  note_progress();
  try {
    const ThreadStopper::Exemption none(false);
    self.run();
  } catch (const Killed&) {  // NOLINT(bugprone-empty-catch): unwinding was its whole purpose.
  }
  note_progress();
  self.state_ = Task::State::kDone;
  pass_baton(self);
  thread_task = nullptr;
}

// Also reached when Killed meets a destructor that was waiting in a collective.
void Scheduler::on_terminate() {
  Scheduler& scheduler = *active_scheduler;
  Task* self = thread_task;
  if (self == nullptr) {
    scheduler.previous_terminate_();
    std::abort();
  }
  if (!self->killed_) self->on_terminate();
  self->state_ = Task::State::kDone;
  self->thread_.detach();
  scheduler.pass_baton(*self);
  while (true) ::pause();
}

}  // namespace lockstep::test::internal
