#include "lockstep/framework/metrics/ranking.h"

#include <cmath>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/metrics/internal/labels.h"

namespace lockstep {
namespace {

// Ignored samples are marked and dropped later, since dropping them at once would wait for a GPU.
constexpr int kIgnored = -1;

at::Tensor number_like(const at::Tensor& tensor, double value) {
  return at::full({}, value, tensor.options().dtype(at::kDouble));
}

// masked_select would first widen the mask to two int64 per sample.
at::Tensor sorted_where(const at::Tensor& scores, const at::Tensor& mask) {
  const at::Tensor chosen = scores.index_select(0, mask.nonzero().squeeze(1));
  return std::get<0>(chosen.sort());
}

}  // namespace

namespace internal {

using metrics::Average;

ScoreKeeper::ScoreKeeper(const metrics::ClassificationOptions& options)
    : options_(checked(options)) {
  if (is_multiclass() && options.average == Average::kMicro) {
    throw MisconfigurationError(
        "A multiclass Auroc or AveragePrecision has no micro average. Use kMacro, kWeighted or "
        "kNone.");
  }
  add_list_state("scores");
  add_list_state("target");
}

void ScoreKeeper::accumulate(const MetricInputs& inputs) {
  const auto [scores, target] = read_samples(inputs, options_);
  if (!scores.is_floating_point()) {
    throw MetricError(fmt::format("Expected floating-point scores, but got preds {}.",
                                  describe(inputs.all()[0])));
  }
  const at::Tensor labels = target.values.to(is_multiclass() ? at::kInt : at::kChar);
  append("scores", scores);
  append("target", target.kept.defined() ? labels.masked_fill(~target.kept, kIgnored) : labels);
}

at::Tensor ScoreKeeper::evaluate() const {
  at::Tensor scores = concatenated("scores");
  at::Tensor target = concatenated("target");
  if (scores.size(0) == 0) {
    throw MetricError(fmt::format(
        "{} has no samples to compute a value from. Call update() on at least one rank.",
        short_name()));
  }
  const Average average = options_.average.value_or(Average::kMacro);
  if (average == Average::kMicro) {
    scores = scores.reshape({-1, 1});
    target = target.reshape({-1, 1});
  }
  // A sigmoid keeps the order of scores, so only a softmax matters here.
  if (is_multiclass()) {
    const auto out_of_unit_range = [&] {
      return (((scores < 0) | (scores > 1)).any(1) & (target != kIgnored)).any().item<bool>();
    };
    if (options_.logits ? *options_.logits : out_of_unit_range()) {
      scores = scores.softmax(1, at::promote_types(scores.scalar_type(), at::kFloat));
    }
  }

  std::vector<at::Tensor> values;
  std::vector<at::Tensor> counted;
  double total_weight = 0;
  for (int64_t column = 0; column < scores.size(1); ++column) {
    const at::Tensor labels = is_multiclass() ? target : target.select(1, column);
    const at::Tensor positive = labels == (is_multiclass() ? column : 1);
    const at::Tensor positives = sorted_where(scores.select(1, column), positive);
    const at::Tensor negatives =
        sorted_where(scores.select(1, column), (labels != kIgnored) & ~positive);
    const at::Tensor value = value_of(positives, negatives);
    values.push_back(
        at::where(positives.isnan().any() | negatives.isnan().any(), std::nan(""), value));
    if (positives.numel() == 0 && value.isnan().item<bool>()) continue;
    const double weight = average == Average::kWeighted ? positives.numel() : 1;
    counted.push_back(values.back() * weight);
    total_weight += weight;
  }
  if (average == Average::kNone) return at::stack(values);
  if (counted.empty()) return number_like(scores, std::nan(""));
  return at::stack(counted).sum() / std::max(total_weight, 1.0);
}

}  // namespace internal

namespace metrics {

at::Tensor Auroc::value_of(const at::Tensor& positives, const at::Tensor& negatives) const {
  const double pairs = static_cast<double>(positives.numel()) * negatives.numel();
  if (pairs == 0) return number_like(positives, 0);
  const auto beaten = [&](bool or_tied) {
    return at::searchsorted(negatives, positives, /*out_int32=*/false, /*right=*/or_tied).sum();
  };
  return (beaten(false) + beaten(true)).to(at::kDouble) / (2 * pairs);
}

at::Tensor AveragePrecision::value_of(const at::Tensor& positives,
                                      const at::Tensor& negatives) const {
  if (positives.numel() == 0) return number_like(positives, is_multiclass() ? std::nan("") : 0);
  const auto at_or_above = [&](const at::Tensor& scores) {
    return at::searchsorted(scores, positives).neg_().add_(scores.numel()).to(at::kDouble);
  };
  const at::Tensor hits = at_or_above(positives);
  return hits.div_(at_or_above(negatives).add_(hits)).mean();
}

}  // namespace metrics
}  // namespace lockstep
