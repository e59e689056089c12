// Prints the seconds of a step through the Trainer and in a hand-written loop, as a JSON object to
// a line.

#include <iostream>

#include <fmt/format.h>

#include "lockstep/tools/benchmarks/jobs.h"

namespace lockstep::benchmarks {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The two loops take turns, so that a drift of the machine's speed affects both.
void compare(std::string_view name, Widths widths, at::Device device) {
  constexpr int64_t kSteps = 100;
  constexpr int64_t kBatch = 64;
  std::cout << fmt::format(R"({{"name": "{}, on the {}", "on_gpu": {})", name,
                           device.is_cuda() ? "GPU" : "CPU", device.is_cuda());
  if (device.is_cpu() || torch::cuda::is_available()) {
    const Batch data = samples(widths, kBatch * (kSteps + kWarmUpSteps));
    Regression model(widths);
    std::vector<double> by_hand;
    std::vector<double> trainer;
    for (int turn = 0; turn < 9; ++turn) {
      by_hand.push_back(timed_by_hand(model, data, kBatch, device));
      trainer.push_back(*timed_fit({.accelerator = device.is_cuda() ? "gpu" : "cpu", .devices = 1},
                                   model, DataLoader(data, {.batch_size = kBatch, .shuffle = true}),
                                   kSteps));
    }
    std::cout << fmt::format(R"(, "by_hand": {}, "trainer": {})", median(by_hand), median(trainer));
  }
  std::cout << "}\n" << std::flush;
}

}  // namespace
}  // namespace lockstep::benchmarks

int main() {
  using namespace lockstep::benchmarks;
  torch::set_num_threads(1);
  compare("An MLP of 784, 256 and 10", kMlp, at::kCPU);
  compare("An MLP of 784, 256 and 10", kMlp, {at::kCUDA, 0});
  compare("Four layers of 1024", kFourMillion, {at::kCUDA, 0});
}
