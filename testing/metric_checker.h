// Checks that a metric gives one value however its data is split over ranks and batches.
//
//   const auto check = lockstep::test::check_metric(MeanError(), {preds, target}, [](auto data) {
//     return (data[0] - data[1]).mean();
//   });
//   EXPECT_TRUE(check.passed) << check.message;
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/framework/metrics/metric.h"

namespace lockstep::test {

struct MetricCheckOptions {
  int max_world_size = 8;
  int splits_per_world_size = 6;
  /// Under "nccl" each rank's metric and data are on a virtual GPU.
  std::string backend = "gloo";
  uint64_t seed = 0;
  /// As torch::allclose takes them. NaN equals NaN.
  double rtol = 1e-5;
  double atol = 1e-8;
};

/// The numbers of the samples in each batch of each rank: [rank][batch][position].
using Split = std::vector<std::vector<std::vector<int64_t>>>;

struct MetricCheck {
  bool passed = true;
  std::string message;
  /// If it failed, a split that disagrees, from which no rank, batch or sample could be taken.
  Split smallest;
};

/// The right value for some of the samples, given as columns like the data.
using ReferenceMetric = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

/// Runs fresh copies of `metric` in the simulator. `data` holds the arguments of update(), on the
/// CPU, with a row for each sample. Splits keep the samples in order, and include uneven and idle
/// ranks. Throws MisconfigurationError for unusable data or options.
MetricCheck check_metric(const Metric& metric, const std::vector<at::Tensor>& data,
                         const ReferenceMetric& reference, const MetricCheckOptions& options = {});

}  // namespace lockstep::test
