#include "lockstep/scenarios/estimate.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/mocks/report/internal/text.h"
#include "lockstep/scenarios/internal/estimate/search.h"
#include "lockstep/scenarios/internal/estimate/summary.h"
#include "lockstep/scenarios/internal/model.h"
#include "lockstep/scenarios/internal/report_json.h"

namespace lockstep::test {
namespace {

using internal::format_bytes;
using internal::format_table;
using Rows = std::vector<std::vector<std::string>>;

std::string format_seconds(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.4g} s", seconds);
}

std::string percent(double share) { return fmt::format("{:.1f}%", share * 100); }

/// "mesh of shard 8 x tensor 2, stage 3, 4 microbatches".
std::string describe_layout(const StrategyOptions& strategy) {
  std::vector<std::string> sizes;
  for (const auto& [name, size] : {std::pair("replicate", strategy.replicate),
                                   {"shard", strategy.shard},
                                   {"tensor", strategy.tensor},
                                   {"pipeline", strategy.pipeline}}) {
    if (size > 1) sizes.push_back(fmt::format("{} {}", name, *size));
  }
  std::string text = sizes.empty() ? strategy.name : fmt::to_string(fmt::join(sizes, " x "));
  if (strategy.stage && strategy.shard != 1) text += fmt::format(", stage {}", *strategy.stage);
  if (strategy.microbatches > 1) text += fmt::format(", {} microbatches", *strategy.microbatches);
  return text;
}

/// As C++, and so in the order of the fields.
std::string initializers_of(const StrategyOptions& strategy) {
  std::string text = fmt::format(".name = {:?}", strategy.name);
  const auto add = [&](const char* field, const auto& value) {
    if (value) text += fmt::format(", .{} = {}", field, *value);
  };
  add("stage", strategy.stage);
  if (!strategy.balance.empty())
    text += fmt::format(", .balance = {{{}}}", fmt::join(strategy.balance, ", "));
  add("microbatches", strategy.microbatches);
  add("replicate", strategy.replicate);
  add("shard", strategy.shard);
  add("tensor", strategy.tensor);
  add("pipeline", strategy.pipeline);
  return text;
}

void print_time(std::ostream& out, const Estimate& estimate) {
  out << fmt::format("\nA step takes {}: {:.0f} {} a second, at an MFU of {}.\n",
                     format_seconds(estimate.step_seconds), estimate.tokens_per_second,
                     estimate.counts_samples ? "samples" : "tokens", percent(estimate.mfu));
  Rows rows;
  for (const auto& [cause, seconds] : estimate.seconds) {
    const double share = seconds / estimate.step_seconds;
    if (share >= 0.001) rows.push_back({cause, format_seconds(seconds), percent(share)});
  }
  out << format_table(rows);
}

void print_memory(std::ostream& out, const Estimate& estimate) {
  out << fmt::format("\nRank {} is fullest, in {}: {} allocated, {} reserved.\n",
                     estimate.peak_rank, estimate.peak_moment,
                     format_bytes(estimate.peak_allocated_bytes),
                     format_bytes(estimate.peak_reserved_bytes));
  Rows rows;
  for (const auto& [holding, bytes] : estimate.bytes) {
    rows.push_back(
        {holding, format_bytes(bytes),
         percent(static_cast<double>(bytes) / static_cast<double>(estimate.peak_allocated_bytes))});
  }
  out << format_table(rows);
}

void print_layouts(std::ostream& out, const std::vector<Estimate>& layouts) {
  if (layouts.empty()) {
    out << "\nNo layout fits. Take more GPUs, or shorter sequences.\n";
    return;
  }
  Rows rows{{"step", "MFU", "memory", "batch", "recompute", "mesh"}};
  for (const Estimate& each : layouts) {
    rows.push_back({format_seconds(each.step_seconds), percent(each.mfu),
                    format_bytes(each.needed_bytes), std::to_string(each.batch_size),
                    internal::word_for(each.recompute), describe_layout(each.strategy)});
  }
  const Estimate& best = layouts.front();
  out << "\nThe fastest layouts that fit, for the same global batch:\n"
      << format_table(rows)
      << fmt::format(
             "\nFor the first, give the loader .batch_size = {}, and the Trainer\n"
             "  .strategy = lockstep::StrategyOptions{{{}}}\n",
             best.batch_size, initializers_of(best.strategy));
  if (best.recompute == Recompute::kNone) return;
  out << fmt::format("and call lockstep::recompute(blocks, lockstep::Recompute::{}).\n",
                     best.recompute == Recompute::kFull ? "kFull" : "kSelective");
}

}  // namespace

Estimate estimate(const Scenario& scenario, const EstimateOptions& options) {
  using internal::Coverage;
  const internal::Document& document = *scenario.document;
  Estimate result = internal::summarize(
      document,
      internal::record(document, options.in_full ? Coverage::kFull : Coverage::kFullIfSmall),
      options.timeline);
  result.name = scenario.name;
  result.file = scenario.file;
  if (!options.search) return result;
  const auto timeline = std::exchange(result.timeline, nullptr);
  internal::search_layouts(document, result);
  result.timeline = timeline;
  return result;
}

std::ostream& operator<<(std::ostream& out, const Estimate& estimate) {
  out << fmt::format("{} on {} x {}: {}, batch {}, recompute {}\n", estimate.name, estimate.gpus,
                     estimate.gpu, describe_layout(estimate.strategy), estimate.batch_size,
                     internal::word_for(estimate.recompute))
      << fmt::format("It {}: a GPU needs {} of its {}.\n", estimate.fits ? "fits" : "does not fit",
                     format_bytes(estimate.needed_bytes), format_bytes(estimate.gpu_memory_bytes));
  print_time(out, estimate);
  print_memory(out, estimate);
  for (const std::string& warning : estimate.warnings) out << "warning: " << warning << '\n';
  if (estimate.layouts) print_layouts(out, *estimate.layouts);
  return out;
}

std::string to_json(const Estimate& estimate) {
  return internal::to_text(internal::Json::array({internal::estimate_json(estimate)}), 2) + "\n";
}

}  // namespace lockstep::test
