// tools/bazel run //tools/calibration:calibrate
//
// Fits the constants of scenarios/internal/gpu_table.cc to published measurements, and prints the
// errors of docs/estimate.md. Each run's error is that of a fit without the fifth that it is in.

#include <deque>
#include <fstream>
#include <iostream>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/scenarios/internal/estimate/durations.h"
#include "lockstep/scenarios/internal/estimate/summary.h"
#include "lockstep/tools/calibration/published.h"

namespace lockstep::calibration {
namespace {

using namespace test::internal;

constexpr int kFolds = 5;
constexpr int kRounds = 6;
/// Errors beyond this count less and less, since some clusters are just slow.
constexpr double kUsualError = 0.1;

/// What is expected before any measurement, and by what factor, as a logarithm, that may be off.
struct Constant {
  double Efficiency::* field;
  double expected;
  double doubt;
};
constexpr std::array<Constant, 8> kConstants{{{&Efficiency::product, 0.75, 0.2},
                                              {&Efficiency::attention, 0.45, 0.2},
                                              {&Efficiency::memory, 0.8, 0.1},
                                              {&Efficiency::link, 0.8, 0.2},
                                              {&Efficiency::link_latency, 25e-6, 0.5},
                                              {&Efficiency::network, 0.7, 0.4},
                                              {&Efficiency::crowding, 0.2, 1},
                                              {&Efficiency::fused_memory, 1.2, 0.2}}};
// The logarithms of Ampere's constants, of Hopper's, and of what is left of Hopper's arithmetic at
// 500 W.
using Point = std::vector<double>;
constexpr size_t kPowerLimit = 2 * kConstants.size();

Efficiency efficiency_at(const Point& point, bool is_hopper) {
  Efficiency efficiency;
  for (size_t i = 0; i < kConstants.size(); ++i)
    efficiency.*kConstants[i].field = std::exp(point[i + (is_hopper ? kConstants.size() : 0)]);
  return efficiency;
}

GpuModel gpu_at(const Point& point, GpuModel gpu) {
  gpu.efficiency = efficiency_at(point, gpu.kind != kAmpere);
  if (gpu.kind == kHopperAt500Watts)
    gpu.efficiency = gpu.efficiency.throttled(std::exp(point[kPowerLimit]));
  return gpu;
}

struct Measurement {
  GpuModel gpu;
  std::function<double(const GpuModel&)> predict;
  double value = 0;
  int fold = -1;  ///< Collectives are in every fit.

  double log_error(const Point& point) const {
    return std::log(predict(gpu_at(point, gpu)) / value);
  }

  Point slopes_at(const Point& point) const {
    constexpr double kStep = 0.02;
    const double error = log_error(point);
    Point slopes(point.size());
    for (size_t i = 0; i < point.size(); ++i) {
      const bool is_own = i == kPowerLimit ? gpu.kind == kHopperAt500Watts
                                           : (i < kConstants.size()) == (gpu.kind == kAmpere);
      if (!is_own) continue;
      Point moved = point;
      moved[i] += kStep;
      slopes[i] = (log_error(moved) - error) / kStep;
    }
    return slopes;
  }
};

/// Gauss-Newton with weights for a Cauchy loss. Slopes are costly and change little, so they are
/// taken once, where the constants are expected.
class Fit {
 public:
  explicit Fit(const std::vector<Measurement>& all) : all_(all) {
    for (size_t i = 0; i < kPowerLimit; ++i) {
      expected_[i] = std::log(kConstants[i % kConstants.size()].expected);
      firmness_[i] = std::pow(kConstants[i % kConstants.size()].doubt, -2);
    }
    for (const Measurement& each : all) slopes_.push_back(vector(each.slopes_at(expected_)));
  }

  Point without(int fold) const {
    Point point = expected_;
    for (int round = 0; round < kRounds; ++round) {
      const at::Tensor curvature = vector(firmness_).diag();
      const at::Tensor gradient = vector(firmness_) * (vector(point) - vector(expected_));
      for (size_t i = 0; i < all_.size(); ++i) {
        if (all_[i].fold == fold) continue;
        const double error = all_[i].log_error(point);
        const double weight = 2 / (kUsualError * kUsualError + error * error);
        curvature.addr_(slopes_[i], slopes_[i], 1, weight);
        gradient.add_(slopes_[i], weight * error);
      }
      const at::Tensor step = at::linalg_solve(curvature, gradient);
      for (size_t i = 0; i < point.size(); ++i) point[i] -= step[i].item<double>();
    }
    return point;
  }

 private:
  static at::Tensor vector(const Point& values) { return at::tensor(values, at::kDouble); }

  const std::vector<Measurement>& all_;
  Point expected_ = Point(kPowerLimit + 1, std::log(0.85));
  Point firmness_ = Point(kPowerLimit + 1, 25);
  std::vector<at::Tensor> slopes_;
};

/// Only within a node, since the others do not say what their network is.
void add_collectives(const Json& rows, std::vector<Measurement>& all) {
  for (const Json& row : rows) {
    if (row["nodes"] > 1) continue;
    const bool reduces = row["op"] == "all_reduce";
    const TapedCollective collective{
        .pattern = reduces ? TapedCollective::Pattern::kReduce : TapedCollective::Pattern::kSpread,
        .bytes = row["bytes"],
        .ranks = row["gpus"]};
    const double moved = collective.bytes * (reduces ? 2 : 1) * (1 - 1.0 / collective.ranks);
    all.push_back({gpu_of({{"gpu", row["gpu"] == "a100-sxm" ? "a100-sxm-80gb" : row["gpu"]}}),
                   [collective](const GpuModel& gpu) { return seconds_of(collective, gpu); },
                   moved / (row["bus_gb_per_s"].get<double>() * 1e9)});
  }
}

void print_errors(const char* what, const std::vector<double>& errors) {
  std::cout << fmt::format("| {} | {} | {:.1f}% | {:.1f}% |\n", what, errors.size(),
                           100 * percentile(errors, 0.5), 100 * percentile(errors, 0.9));
}

void print_constants(const Point& point) {
  for (const bool is_hopper : {false, true}) {
    const Efficiency efficiency = efficiency_at(point, is_hopper);
    std::cout << (is_hopper ? kHopper : kAmpere) << ':';
    for (const Constant& each : kConstants)
      std::cout << fmt::format(" {:.3g},", efficiency.*each.field);
    std::cout << '\n';
  }
  std::cout << fmt::format("{}: {:.3g}\n", kHopperAt500Watts, std::exp(point[kPowerLimit]));
}

test::Estimate memory_of(const RecordedStep& recording, const GpuModel& gpu) {
  test::Estimate estimate;
  add_memory(recording, gpu, estimate);
  return estimate;
}

/// A published run, and the same job without values.
struct Run {
  Json row;
  int fold;
  GpuModel gpu;
  RecordedStep recording;
  std::optional<Measurement> time;
  std::optional<Measurement> memory;

  Run(const Json& published, int number) : row(published), fold(number % kFolds) {
    const test::Scenario scenario = scenario_of(row);
    gpu = gpu_of(scenario.document->root["cluster"]);
    recording = record(*scenario.document, Coverage::kShort);
    const auto seconds = [this](const GpuModel& on) {
      return play(step_of(recording), on).seconds;
    };
    const auto gibibytes = [this](const GpuModel& on) {
      return static_cast<double>(memory_of(recording, on).peak_reserved_bytes) / 0x1p30;
    };
    if (!row["step_seconds"].is_null()) time = {gpu, seconds, row["step_seconds"], fold};
    if (!row["peak_gib"].is_null()) memory = {gpu, gibibytes, row["peak_gib"], fold};
  }
};

void calibrate() {
  if (const char* root = std::getenv("BUILD_WORKSPACE_DIRECTORY"))
    std::filesystem::current_path(root);
  const Json published = Json::parse(std::ifstream(kPublishedFile));
  std::deque<Run> runs;
  std::vector<Measurement> all;
  for (const Json& row : published["runs"]) {
    const Run& run = runs.emplace_back(row, static_cast<int>(runs.size()));
    for (const auto& each : {run.time, run.memory}) {
      if (each) all.push_back(*each);
    }
  }
  add_collectives(published["collectives"], all);
  const Fit fit(all);
  std::array<Point, kFolds> points;
  for (int fold = 0; fold < kFolds; ++fold) points[fold] = fit.without(fold);

  std::vector<double> of_time;
  std::vector<double> of_memory;
  int right = 0;
  for (const Run& run : runs) {
    const Point& point = points[run.fold];
    const auto judge = [&](const char* what, const std::optional<Measurement>& measured,
                           std::vector<double>& errors) -> std::string {
      if (!measured) return "";
      const double error = std::expm1(measured->log_error(point));
      errors.push_back(std::abs(error));
      return fmt::format("{} {:+4.0f}%", what, 100 * error);
    };
    const test::Estimate memory = memory_of(run.recording, gpu_at(point, run.gpu));
    const bool agrees = memory.fits == run.row["fits"];
    right += agrees ? 1 : 0;
    std::cout << fmt::format("{:<56} {:<11} {:<13} needs {:3} GiB{}\n",
                             run.row["id"].get<std::string>(), judge("time", run.time, of_time),
                             judge("memory", run.memory, of_memory), memory.needed_bytes >> 30,
                             agrees ? "" : ", which is the wrong verdict");
  }
  std::cout << "\n| | Runs | Median error | 90th percentile |\n|---|---|---|---|\n";
  print_errors("Step time", of_time);
  print_errors("Peak memory", of_memory);
  std::cout << fmt::format("\n{} of {} verdicts on fitting are right.\n\n", right, runs.size());
  print_constants(fit.without(kFolds));
}

}  // namespace
}  // namespace lockstep::calibration

int main() try { lockstep::calibration::calibrate(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
