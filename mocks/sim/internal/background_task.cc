#include "lockstep/mocks/sim/internal/background_task.h"

#include <ATen/Parallel.h>

#include "lockstep/mocks/sim/internal/simulated_process.h"

namespace lockstep::test::internal {

std::function<void()> BackgroundTask::start(SimulatedProcess& process, Host& host,
                                            std::function<void()> work) {
  if (!process.check_alive()) return [] {};
  BackgroundTask& task = *process.background_tasks.emplace_back(
      std::make_unique<BackgroundTask>(process, host, std::move(work)));
  process.world().scheduler.add(task);
  return [&task] { task.wait(); };
}

void BackgroundTask::run() {
  at::internal::lazy_init_num_threads();
  process_.enter(host_, std::exchange(work_, nullptr));
  done_ = true;
  if (awaited_) process_.world().scheduler.wake(process_);
}

void BackgroundTask::wait() {
  awaited_ = true;
  while (!done_ && !process_.record.killed) process_.world().scheduler.block(Time::max());
  Scheduler::reap(*this);
}

void BackgroundTask::on_enter() { process_.on_enter(); }
void BackgroundTask::on_leave() { process_.on_leave(); }
void BackgroundTask::on_terminate() { process_.on_terminate(); }

}  // namespace lockstep::test::internal
