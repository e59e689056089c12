// The least that a step of the small job can cost where each rank is a thread that runs c10d's
// reducer. No Trainer, simulator or check takes part, and the all-reduce adds nothing up.

#include <sched.h>

#include <deque>
#include <thread>

#include <benchmark/benchmark.h>

#include "lockstep/framework/strategies/internal/plain_reducer.h"
#include "lockstep/mocks/sim/internal/scheduler.h"
#include "lockstep/tools/benchmarks/jobs.h"

namespace lockstep::benchmarks {
namespace {

using test::internal::Semaphore;

// An all-reduce wakes the next thread of a ring, and waits until the turn has come round.
class Ring : public c10d::ProcessGroup {
 public:
  Ring(int rank, int size, Semaphore& own, Semaphore& next)
      : c10d::ProcessGroup(rank, size), own_(own), next_(next) {}

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    next_.release();
    own_.acquire();
    const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(tensors);
    return c10d::Work::create_from_future(future);
  }

 private:
  Semaphore& own_;
  Semaphore& next_;
};

double seconds_of_steps(const c10::intrusive_ptr<c10d::ProcessGroup>& ring, int64_t steps) {
  Regression model(kSmall);
  torch::optim::SGD sgd(model.parameters(), kRate);
  internal::PlainReducer reducer(model.parameters(), {{0, 1}}, ring, c10d::kDefaultBucketBytesCap,
                                 /*find_unused=*/false);
  const Batch batch = samples(kSmall, 2);
  Clock::time_point start;
  for (int64_t step = -kWarmUpSteps; step < steps; ++step) {
    if (step == 0) start = Clock::now();
    sgd.zero_grad();
    const at::Tensor loss = model.training_step(batch, step);
    reducer.prepare_for_backward({loss});
    loss.backward();
    sgd.step();
  }
  return seconds_since(start);
}

/// The seconds of rank 0's steps after the warm-up. All threads stay on one core, where turns cost
/// least.
double run_in_turn(int size, int64_t steps) {
  torch::set_num_threads(1);
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(::sched_getcpu(), &core);
  double seconds = 0;
  std::deque<Semaphore> turns(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    test::internal::make_room_for_sleepers(rank + 1);
    threads[rank] = std::jthread([&, rank] {
      ::sched_setaffinity(0, sizeof core, &core);
      Semaphore& next = turns[(rank + 1) % size];
      turns[rank].acquire();
      const double own =
          seconds_of_steps(c10::make_intrusive<Ring>(rank, size, turns[rank], next), steps);
      if (rank == 0) seconds = own;
      next.release();
    });
  }
  turns[0].release();
  threads.clear();
  return seconds;
}

// Argument: threads.
void step_in_turn(benchmark::State& state) {
  constexpr int64_t kSteps = 100;
  const int size = static_cast<int>(state.range(0));
  for ([[maybe_unused]] const auto repetition : state)
    state.SetIterationTime(run_in_turn(size, kSteps) / kSteps / size);
}

// Arguments: threads and steps. It is for timing the whole program.
void whole_job(benchmark::State& state) {
  for ([[maybe_unused]] const auto repetition : state)
    run_in_turn(static_cast<int>(state.range(0)), state.range(1) - kWarmUpSteps);
}

BENCHMARK(step_in_turn)
    ->Arg(1)
    ->Arg(64)
    ->UseManualTime()
    ->Iterations(1)
    ->Unit(benchmark::kMicrosecond);
BENCHMARK(whole_job)->Args({256, 20})->Args({16384, 3})->Iterations(1)->UseRealTime();

}  // namespace
}  // namespace lockstep::benchmarks

BENCHMARK_MAIN();
