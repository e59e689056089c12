#include "lockstep/scenarios/internal/estimate/summary.h"

#include <fmt/format.h>

#include "lockstep/scenarios/internal/fields.h"
#include "lockstep/scenarios/internal/model.h"
#include "lockstep/scenarios/internal/options.h"

namespace lockstep::test::internal {
namespace {

/// Real fused kernels keep more than ideal ones, and a calibrated margin stands for that. A job
/// cannot do without its activations' share of the margin. The rest it takes where there is room.
std::pair<int64_t, int64_t> reserved_and_needed(const MemoryPeak& peak, bool fused,
                                                const GpuModel& gpu) {
  const auto margin_of = [&](int64_t bytes) -> int64_t {
    return fused ? std::llround(static_cast<double>(bytes) * (gpu.efficiency.fused_memory - 1)) : 0;
  };
  const int64_t cached = peak.reserved_bytes - peak.allocated_bytes;
  const int64_t wanted = std::max<int64_t>(margin_of(peak.allocated_bytes) - cached, 0);
  const int64_t activations = peak.bytes_by_holding[static_cast<size_t>(Holding::kActivations)];
  const int64_t needed = std::clamp<int64_t>(margin_of(activations), 0, wanted);
  return {peak.reserved_bytes + std::clamp(gpu.memory_bytes - peak.needed_bytes, needed, wanted),
          peak.needed_bytes + needed};
}

std::vector<std::string> warnings_of(const RecordedStep& recording) {
  std::set<std::string> all;
  for (const DryRank& rank : recording.ranks) {
    for (const Warning& each : rank.warnings) all.insert(each.message);
    for (const std::string& place : rank.readers) {
      all.insert(
          fmt::format("The code {}{} reads a value from a GPU. There are none, so it was given 0.",
                      place.starts_with("in ") ? "" : "at ", place));
    }
  }
  return {all.begin(), all.end()};
}

std::shared_ptr<StepDrawing> drawing_of(const RecordedStep& recording, const GpuModel& gpu,
                                        double seconds) {
  constexpr size_t kMostLanes = 8;
  constexpr size_t kMostSpans = 20'000;
  const auto drawing = std::make_shared<StepDrawing>();
  const size_t ranks = recording.ranks.size();
  const size_t lanes = std::min(ranks, kMostLanes);
  for (size_t lane = 0; lane < lanes; ++lane) {
    const size_t number = lane * (ranks - 1) / std::max<size_t>(lanes - 1, 1);
    drawing->lanes[number].rank = recording.ranks[number].rank;
  }
  const auto times =
      static_cast<size_t>((1 + recording.more_batches) * (1 + recording.more_microbatches));
  if (recording.ranks[0].tape.kernels.size() * times > kMostSpans)
    drawing->resolution = seconds / kMostSpans;
  play(step_of(recording), gpu, drawing.get());
  return drawing;
}

template <typename Amount>
Json shares_json(const std::vector<Share<Amount>>& shares) {
  Json all = Json::object();
  for (const auto& [name, amount] : shares) all[name] = amount;
  return all;
}

Json strategy_json(const StrategyOptions& options) {
  Json strategy{{"name", options.name}};
  const auto put = [&](const char* key, const auto& value) {
    if (value) strategy[key] = *value;
  };
  put("replicate", options.replicate);
  put("shard", options.shard);
  put("tensor", options.tensor);
  put("pipeline", options.pipeline);
  put("stage", options.stage);
  put("microbatches", options.microbatches);
  if (!options.balance.empty()) strategy["balance"] = options.balance;
  return strategy;
}

}  // namespace

TapedStep step_of(const RecordedStep& recording) {
  TapedStep step{{}, recording.more_microbatches, recording.more_batches};
  for (const DryRank& rank : recording.ranks) step.tapes.push_back(&rank.tape);
  return step;
}

void add_memory(const RecordedStep& recording, const GpuModel& gpu, Estimate& estimate) {
  constexpr std::array kHoldings{"weights", "gradients", "optimizer state", "activations",
                                 "buffers"};
  constexpr std::array kMoments{"setting up", "the forward pass", "the backward pass",
                                "recomputation", "the optimizer's step"};
  for (const DryRank& rank : recording.ranks) {
    for (const MemoryPeak& peak : rank.gpus) {
      const auto [reserved, needed] = reserved_and_needed(peak, recording.fused, gpu);
      estimate.peak_reserved_bytes = std::max(estimate.peak_reserved_bytes, reserved);
      estimate.needed_bytes = std::max(estimate.needed_bytes, needed);
      if (peak.allocated_bytes <= estimate.peak_allocated_bytes) continue;
      estimate.peak_allocated_bytes = peak.allocated_bytes;
      estimate.peak_rank = rank.rank;
      estimate.peak_moment = fmt::format(
          "{}, near {}", kMoments.at(static_cast<size_t>(peak.phase)), peak.operator_name);
      estimate.bytes.clear();
      for (size_t i = 0; i < kHoldings.size(); ++i)
        estimate.bytes.push_back({kHoldings[i], peak.bytes_by_holding[i]});
    }
  }
  estimate.gpu_memory_bytes = gpu.memory_bytes;
  estimate.fits = estimate.needed_bytes <= estimate.gpu_memory_bytes;
}

Estimate summarize(const Document& document, const RecordedStep& recording, bool with_timeline) {
  const GpuModel gpu = gpu_of(section(document.root, "cluster"));
  const Playback playback = play(step_of(recording), gpu);
  Estimate estimate{.gpu = gpu.name,
                    .gpus = recording.gpus,
                    .strategy = recording.strategy,
                    .batch_size = recording.batch_size,
                    .recompute = recompute_of(section(document.root, "model")),
                    .step_seconds = playback.seconds,
                    .tokens_per_second = recording.tokens / playback.seconds,
                    .counts_samples = check_model(document).shape.vocabulary == 0,
                    .mfu = playback.model_flops * recording.world_size /
                           (playback.seconds * recording.gpus * gpu.flops_16),
                    .warnings = warnings_of(recording)};
  for (const auto& [cause, seconds] : playback.seconds_by_cause) {
    if (seconds > 0) estimate.seconds.push_back({cause, seconds});
  }
  std::ranges::stable_sort(estimate.seconds, std::greater(), &Share<double>::amount);
  add_memory(recording, gpu, estimate);
  if (with_timeline) estimate.timeline = drawing_of(recording, gpu, playback.seconds);
  return estimate;
}

Json estimate_json(const Estimate& estimate) {
  Json json{{"name", estimate.name},
            {"file", estimate.file},
            {"gpu", estimate.gpu},
            {"gpus", estimate.gpus},
            {"strategy", strategy_json(estimate.strategy)},
            {"batch_size", estimate.batch_size},
            {"recompute", word_for(estimate.recompute)},
            {"fits", estimate.fits},
            {"step_seconds", estimate.step_seconds},
            {"tokens_per_second", estimate.tokens_per_second},
            {"mfu", estimate.mfu},
            {"seconds", shares_json(estimate.seconds)},
            {"peak_allocated_bytes", estimate.peak_allocated_bytes},
            {"peak_reserved_bytes", estimate.peak_reserved_bytes},
            {"needed_bytes", estimate.needed_bytes},
            {"gpu_memory_bytes", estimate.gpu_memory_bytes},
            {"peak_rank", estimate.peak_rank},
            {"peak_moment", estimate.peak_moment},
            {"bytes", shares_json(estimate.bytes)},
            {"warnings", estimate.warnings}};
  if (!estimate.layouts) return json;
  json["layouts"] = Json::array();
  for (const Estimate& each : *estimate.layouts) json["layouts"].push_back(estimate_json(each));
  return json;
}

}  // namespace lockstep::test::internal
