// Lockstep's side of the metrics benchmark. Makes one measurement, as metrics_peer.py does, and
// prints it as JSON.
//
//   metrics_benchmark accuracy UPDATES
//   metrics_benchmark auroc SAMPLES

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <torch/torch.h>

#include "lockstep/framework/internal/text.h"
#include "lockstep/framework/metrics/metrics.h"

namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

int64_t peak_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

void accuracy(int64_t updates) {
  constexpr int kBatches = 64;
  constexpr int kRounds = 7;
  const std::vector<at::Tensor> scores = torch::randn({kBatches, 256, 10}).unbind();
  const std::vector<at::Tensor> classes = torch::randint(10, {kBatches, 256}).unbind();
  lockstep::metrics::Accuracy metric({.num_classes = 10});
  std::vector<double> rounds;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = Clock::now();
    for (int64_t i = 0; i < updates; ++i)
      metric.update(scores[i % kBatches], classes[i % kBatches]);
    rounds.push_back(seconds_since(start) / updates);
  }
  std::ranges::sort(rounds);
  fmt::println(R"({{"seconds": {}, "value": {}}})", rounds[kRounds / 2],
               metric.compute().item<double>());
}

void auroc(int64_t samples) {
  constexpr int64_t kBatch = 10'000;
  const auto run = [&](int64_t count) {
    lockstep::metrics::Auroc metric;
    for (int64_t done = 0; done < count; done += kBatch) {
      const at::Tensor scores = torch::rand({std::min(kBatch, count - done)});
      metric.update(scores, (torch::rand_like(scores) < scores).to(at::kLong));
    }
    return metric.compute().item<double>();
  };
  run(kBatch);  // Pages in the kernels, which are not the samples' memory.
  const int64_t before = peak_bytes();
  const auto start = Clock::now();
  const double value = run(samples);
  fmt::println(R"({{"seconds": {}, "bytes": {}, "value": {}}})", seconds_since(start),
               peak_bytes() - before, value);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view name = argc == 3 ? argv[1] : "";
  const int64_t count =
      argc == 3 ? lockstep::internal::parse_integer<int64_t>(argv[2]).value_or(0) : 0;
  if ((name != "accuracy" && name != "auroc") || count < 1) {
    fmt::println(stderr, "Usage: metrics_benchmark accuracy UPDATES | auroc SAMPLES");
    return 2;
  }
  torch::set_num_threads(1);
  torch::manual_seed(0);
  name == "accuracy" ? accuracy(count) : auroc(count);
}
