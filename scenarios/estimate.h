// Says whether a job fits its GPUs and how fast it goes, by running it without values.
//
//   const Estimate plan = estimate(read_scenario("llama.yaml", Use::kEstimate));
//   EXPECT_TRUE(plan.fits) << plan;
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "lockstep/framework/layers/recompute.h"
#include "lockstep/framework/strategies/strategy_options.h"
#include "lockstep/scenarios/scenario.h"

namespace lockstep::test {

struct EstimateOptions {
  /// Also tries other layouts for the same global batch.
  bool search = false;
  /// Runs every rank and every microbatch, and not one of those that are alike. Small jobs do so
  /// anyway.
  bool in_full = false;
  bool timeline = false;  ///< For a page or a trace.
};

/// A named part of a whole.
template <typename Amount>
struct Share {
  std::string name;
  Amount amount{};
};

namespace internal {
struct StepDrawing;
}

struct Estimate {
  std::string name;
  std::string file;
  std::string gpu;
  int gpus = 0;
  StrategyOptions strategy;
  int64_t batch_size = 0;  ///< On each rank.
  Recompute recompute = Recompute::kNone;

  bool fits = false;
  double step_seconds = 0;       ///< Of an optimizer step.
  double tokens_per_second = 0;  ///< Or samples, if the model is no transformer.
  bool counts_samples = false;
  double mfu = 0;  ///< The model's arithmetic, as a share of the GPUs' 16-bit peak.
  /// Where a step's time goes, on average over the ranks. They add up to `step_seconds`.
  std::vector<Share<double>> seconds;

  // Of the fullest GPU.
  int64_t peak_allocated_bytes = 0;
  int64_t peak_reserved_bytes = 0;
  int64_t needed_bytes = 0;  ///< With the CUDA context and NCCL's buffers.
  int64_t gpu_memory_bytes = 0;
  int peak_rank = 0;
  std::string peak_moment;  ///< "the backward pass, near mm".
  /// What the allocated peak holds.
  std::vector<Share<int64_t>> bytes;

  std::vector<std::string> warnings;
  /// From a search: the fastest that fit, fastest first.
  std::optional<std::vector<Estimate>> layouts;
  std::shared_ptr<const internal::StepDrawing> timeline;
};

/// Throws Error if the job cannot run at all, or not without values.
Estimate estimate(const Scenario& scenario, const EstimateOptions& options = {});

std::ostream& operator<<(std::ostream& out, const Estimate& estimate);

/// A JSON array with one object.
std::string to_json(const Estimate& estimate);

// These draw a step if the estimate has a timeline.
std::string to_html(const Estimate& estimate);
std::string to_trace(const Estimate& estimate);

}  // namespace lockstep::test
