// The least that the small job can cost where each rank is a thread that runs c10d's reducer. No
// Trainer, simulator, virtual GPU or check takes part.

#include <malloc.h>
#include <sched.h>

#include <deque>
#include <thread>

#include <ATen/CPUGeneratorImpl.h>
#include <benchmark/benchmark.h>

#include "lockstep/framework/strategies/internal/plain_reducer.h"
#include "lockstep/mocks/sim/internal/process_globals.h"
#include "lockstep/mocks/sim/internal/scheduler.h"
#include "lockstep/testing/scratch_folder.h"
#include "lockstep/tools/benchmarks/jobs.h"

namespace lockstep::benchmarks {
namespace {

using test::internal::Semaphore;

struct Job {
  int ranks = 1;
  int64_t steps = 0;
  /// Also what a right result needs: each step gathers its batch, the all-reduce adds up, and each
  /// rank has its own environment and generator.
  bool complete = true;
  /// If given, rank 0 saves here after every second step, and each rank loads what is there.
  std::filesystem::path checkpoint;
};

/// What the threads of a job share.
struct Ring {
  explicit Ring(int ranks) : turns(ranks) {}

  std::deque<Semaphore> turns;
  std::array<at::Tensor, 2> sums;  ///< Rank 0 begins one while the others still read the last.
  const at::Tensor data = samples(kSmall, 64)["inputs"];
};

// An all-reduce wakes the next thread of the ring, and waits until the turn has come round.
class Member : public c10d::ProcessGroup {
 public:
  Member(int rank, const Job& job, Ring& ring)
      : c10d::ProcessGroup(rank, job.ranks), complete_(job.complete), ring_(ring) {}

  void take_turn() {
    ring_.turns[rank_].acquire();
    if (complete_) globals_.swap();
  }

  void pass_turn() {
    if (complete_) globals_.swap();
    ring_.turns[(rank_ + 1) % size_].release();
  }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    at::Tensor& sum = ring_.sums[calls_++ % 2];
    if (complete_) sum = rank_ == 0 ? tensors[0].clone() : sum.add_(tensors[0]);
    pass_turn();
    take_turn();
    if (complete_) tensors[0].copy_(sum);
    const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(tensors);
    return c10d::Work::create_from_future(future);
  }

 private:
  bool complete_;
  Ring& ring_;
  size_t calls_ = 0;
  test::internal::ProcessGlobals globals_{{}, /*seed=*/0, std::cout.rdbuf()};
};

void save(const Job& job, const Module& model) {
  std::vector<at::Tensor> tensors = model.parameters();
  for (int rank = 0; rank < job.ranks; ++rank)
    tensors.push_back(at::detail::getDefaultCPUGenerator().get_state());
  const std::vector<char> bytes = torch::pickle_save(tensors);
  DiskFileSystem().write(job.checkpoint, {bytes.data(), bytes.size()});
}

void load(const Job& job) {
  DiskFileSystem disk;
  if (job.checkpoint.empty() || !disk.exists(job.checkpoint)) return;
  const std::string bytes = disk.read(job.checkpoint);
  torch::pickle_load({bytes.begin(), bytes.end()});
}

/// The seconds of the steps after the warm-up.
double train(const Job& job, const Ring& ring, const c10::intrusive_ptr<Member>& member) {
  Regression model(kSmall);
  torch::optim::SGD sgd(model.parameters(), kRate);
  internal::PlainReducer reducer(model.parameters(), {{0, 1}}, member, c10d::kDefaultBucketBytesCap,
                                 /*find_unused=*/false);
  load(job);
  at::Tensor batch = ring.data.slice(0, 0, 2);
  Clock::time_point start;
  for (int64_t step = 0; step < job.steps; ++step) {
    if (step == kWarmUpSteps) start = Clock::now();
    if (job.complete) batch = ring.data.index_select(0, at::tensor({step % 64, int64_t{0}}));
    sgd.zero_grad();
    const at::Tensor loss = model.loss(batch);
    reducer.prepare_for_backward({loss});
    loss.backward();
    sgd.step();
    if (!job.checkpoint.empty() && step % 2 == 1 && member->getRank() == 0) save(job, model);
  }
  return seconds_since(start);
}

/// What rank 0 has timed. All threads stay on one core, where turns cost least.
double run_in_turn(const Job& job) {
  torch::set_num_threads(1);
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(::sched_getcpu(), &core);
  double seconds = 0;
  Ring ring(job.ranks);
  std::vector<std::jthread> threads(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) {
    test::internal::make_room_for_sleepers(rank + 1);
    threads[rank] = std::jthread([&, rank] {
      ::sched_setaffinity(0, sizeof core, &core);
      const auto member = c10::make_intrusive<Member>(rank, job, ring);
      member->take_turn();
      const double own = train(job, ring, member);
      if (rank == 0) seconds = own;
      member->pass_turn();
    });
  }
  ring.turns[0].release();
  threads.clear();
  return seconds;
}

// Arguments: threads, and whether the job is complete.
void step_in_turn(benchmark::State& state) {
  constexpr int64_t kSteps = 100;
  const Job job{static_cast<int>(state.range(0)), kWarmUpSteps + kSteps, state.range(1) != 0};
  for ([[maybe_unused]] const auto repetition : state)
    state.SetIterationTime(run_in_turn(job) / kSteps / job.ranks);
}

// Arguments: threads and steps. It is for timing the whole program, with the command's one heap.
void whole_job(benchmark::State& state) {
  ::mallopt(M_ARENA_MAX, 1);
  for ([[maybe_unused]] const auto repetition : state)
    run_in_turn({static_cast<int>(state.range(0)), state.range(1)});
}

// As a seed of `explore`: 8 steps of 4 ranks, with one restart that loses no step.
void restarted_job(benchmark::State& state) {
  for ([[maybe_unused]] const auto repetition : state) {
    const test::ScratchFolder folder;
    const Job half{.ranks = 4, .steps = 4, .checkpoint = folder.path() / "last.ckpt"};
    run_in_turn(half);
    run_in_turn(half);
  }
}

BENCHMARK(step_in_turn)
    ->Args({1, 0})
    ->Args({64, 0})
    ->Args({64, 1})
    ->UseManualTime()
    ->Iterations(1)
    ->Unit(benchmark::kMicrosecond);
BENCHMARK(whole_job)->Args({256, 20})->Args({16384, 3})->Iterations(1)->UseRealTime();
BENCHMARK(restarted_job)->UseRealTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace lockstep::benchmarks

BENCHMARK_MAIN();
