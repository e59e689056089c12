// What a step costs through the Trainer, and in the simulator, next to a bare LibTorch loop.
//
// Each reports the time of one step of one rank, in the steady state and with the default checks
// on.

#include <chrono>

#include <benchmark/benchmark.h>

#include "lockstep/framework/lockstep.h"
#include "lockstep/testing/pool.h"
#include "lockstep/testing/run.h"
#include "lockstep/tools/benchmarks/jobs.h"

namespace lockstep::benchmarks {
namespace {

void bare_step(benchmark::State& state) {
  torch::set_num_threads(1);
  Regression model(kSmall);
  torch::optim::SGD sgd(model.parameters(), kRate);
  const Batch batch = samples(kSmall, 2);
  for ([[maybe_unused]] const auto step : state) {
    sgd.zero_grad();
    model.training_step(batch, 0).backward();
    sgd.step();
  }
}

// Arguments: ranks, GPUs on each node, and timed steps.
void simulated_step(benchmark::State& state) {
  const int ranks = static_cast<int>(state.range(0));
  const int64_t steps = state.range(2);
  const Batch data = samples(kSmall, 2 * ranks * (steps + kWarmUpSteps));
  const std::string request = "--ntasks-per-node=8 --nodes=" + std::to_string(ranks / 8);
  for ([[maybe_unused]] const auto repetition : state) {
    double seconds = 0;
    const test::Report report = test::run(
        {.nodes = ranks / 8,
         .gpus_per_node = static_cast<int>(state.range(1)),
         .launcher = test::SlurmLauncher{request + (state.range(1) > 0 ? " --gres=gpu:8" : "")}},
        [&] {
          Regression model(kSmall);
          if (const auto step = timed_fit({.strategy = "ddp"}, model,
                                          DataLoader(data, {.batch_size = 2}), steps)) {
            seconds = *step / ranks;
          }
        });
    if (report.outcome != test::Outcome::kCompleted) state.SkipWithError(report.message);
    state.SetIterationTime(seconds);
  }
}

// The two loops take turns, so that a drift of the machine's speed affects both.
void mlp_step(benchmark::State& state) {
  constexpr int64_t kSteps = 100;
  constexpr int64_t kBatch = 64;
  torch::set_num_threads(1);
  const Batch data = samples(kMlp, kBatch * (kSteps + kWarmUpSteps));
  Regression model(kMlp);
  std::vector<double> ratios;
  for ([[maybe_unused]] const auto repetition : state) {
    const double by_hand = timed_by_hand(model, data, kBatch, at::kCPU);
    const double trainer = *timed_fit(
        {.devices = 1}, model, DataLoader(data, {.batch_size = kBatch, .shuffle = true}), kSteps);
    state.SetIterationTime(trainer);
    ratios.push_back(trainer / by_hand);
  }
  std::ranges::sort(ratios);
  state.counters["over_by_hand"] = ratios[ratios.size() / 2];
}

void pool_task(benchmark::State& state) {
  test::Pool pool({.world_size = 2});
  const auto task = [](const Communicator& ranks, const c10::IValue& /*argument*/) -> c10::IValue {
    return at::cat(ranks.all_gather(torch::tensor({ranks.rank()}))).sum().item<int64_t>();
  };
  pool.map(task);
  for ([[maybe_unused]] const auto repetition : state) {
    if (pool.map(task).values.at(0).toInt() != 1) state.SkipWithError("The sum is wrong.");
  }
}

BENCHMARK(pool_task)->UseRealTime()->Unit(benchmark::kMicrosecond);
BENCHMARK(bare_step)->Unit(benchmark::kMicrosecond);
BENCHMARK(simulated_step)
    ->Args({64, 0, 100})
    ->Args({64, 8, 100})
    ->Args({4096, 0, 5})
    ->UseManualTime()
    ->Iterations(1)
    ->Unit(benchmark::kMicrosecond);
BENCHMARK(mlp_step)->UseManualTime()->Iterations(15)->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace lockstep::benchmarks

BENCHMARK_MAIN();
