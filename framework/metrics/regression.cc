#include "lockstep/framework/metrics/regression.h"

#include <cmath>
#include <numeric>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::metrics {
namespace {

std::array<at::Tensor, 2> equally_shaped(const MetricInputs& inputs) {
  const auto [preds, target] = inputs.take<2>();
  if (preds.sizes() != target.sizes()) {
    throw MetricError(fmt::format("Expected equal shapes, but got preds {} and target {}.",
                                  preds.sizes().vec(), target.sizes().vec()));
  }
  return {preds.to(at::kDouble), target.to(at::kDouble)};
}

at::Tensor errors_of(const MetricInputs& inputs) {
  const auto [preds, target] = equally_shaped(inputs);
  return preds - target;
}

// [N, 2]: a prediction and its target in each row.
at::Tensor pairs_of(const MetricInputs& inputs, at::Device device) {
  const auto [preds, target] = equally_shaped(inputs);
  if (preds.dim() > 2 || (preds.dim() == 2 && preds.size(1) != 1)) {
    throw MetricError(fmt::format("Expected one value per sample, as [N] or [N, 1], but got {}.",
                                  preds.sizes().vec()));
  }
  return at::stack({preds.flatten().to(device), target.flatten().to(device)}, 1);
}

// The moments of pairs, kept about their means. Sums of raw squares would lose every digit of a
// small spread around a large mean. They are one tensor, since they can only be merged together.
struct Moments {
  at::Tensor weight;    // [1]
  at::Tensor means;     // [2]
  at::Tensor products;  // [2, 2], summed over the deviations from the means.

  static at::Tensor none() { return at::zeros({7}, at::kDouble); }

  static Moments of(const at::Tensor& pairs) {
    // Measuring from the first pair leaves a constant column with a spread of exactly 0.
    const at::Tensor offsets = pairs - pairs[0];
    const at::Tensor mean_offsets = offsets.mean(0);
    const at::Tensor deviations = offsets - mean_offsets;
    return {at::full({1}, pairs.size(0), pairs.options()), pairs[0] + mean_offsets,
            deviations.t().mm(deviations)};
  }

  static Moments unpack(const at::Tensor& packed) {
    const std::vector<at::Tensor> parts = packed.split_with_sizes({1, 2, 4});
    return {parts[0], parts[1], parts[2].view({2, 2})};
  }

  at::Tensor pack() const { return at::cat({weight, means, products.flatten()}); }

  at::Tensor correlation() const {
    return (products[0][1] / (products[0][0].sqrt() * products[1][1].sqrt())).clamp(-1, 1);
  }
};

// The pairwise formula of Chan, Golub and LeVeque.
at::Tensor merge(const at::Tensor& one, const at::Tensor& other) {
  const Moments a = Moments::unpack(one);
  const Moments b = Moments::unpack(other);
  const at::Tensor weight = a.weight + b.weight;
  const at::Tensor share = b.weight / weight.clamp_min(1);
  const at::Tensor gap = b.means - a.means;
  return Moments{weight, a.means + gap * share,
                 a.products + b.products + at::outer(gap * a.weight * share, gap)}
      .pack();
}

at::Tensor merge_all(const std::vector<at::Tensor>& each) {
  return std::accumulate(each.begin() + 1, each.end(), each.front(), merge);
}

void add_pairs(at::Tensor& moments, const at::Tensor& pairs) {
  if (pairs.size(0) > 0) moments = merge(moments, Moments::of(pairs).pack());
}

// Twice the mean rank of each value's ties, less one, which correlates as the ranks do.
at::Tensor ranks_of(const at::Tensor& values) {
  const auto [sorted, order] = values.sort();
  const at::Tensor ranks = at::searchsorted(sorted, sorted) +
                           at::searchsorted(sorted, sorted, /*out_int32=*/false, /*right=*/true);
  return at::empty_like(sorted).scatter_(0, order, ranks.to(at::kDouble));
}

}  // namespace

MeanSquaredError::MeanSquaredError() {
  add_state("sum", at::zeros({}, at::kDouble), Reduce::kSum);
  add_state("count", at::zeros({}, at::kLong), Reduce::kSum);
}

void MeanSquaredError::accumulate(const MetricInputs& inputs) {
  const at::Tensor errors = errors_of(inputs);
  mutable_state("sum") += errors.square().sum();
  mutable_state("count") += errors.numel();
}

MeanAbsoluteError::MeanAbsoluteError() {
  add_state("sum", at::zeros({}, at::kDouble), Reduce::kSum);
  add_state("count", at::zeros({}, at::kLong), Reduce::kSum);
}

void MeanAbsoluteError::accumulate(const MetricInputs& inputs) {
  const at::Tensor errors = errors_of(inputs);
  mutable_state("sum") += errors.abs().sum();
  mutable_state("count") += errors.numel();
}

R2Score::R2Score() {
  add_state("moments", Moments::none(), merge_all);
  add_state("squared_errors", at::zeros({}, at::kDouble), Reduce::kSum);
}

void R2Score::accumulate(const MetricInputs& inputs) {
  const at::Tensor pairs = pairs_of(inputs, device());
  add_pairs(mutable_state("moments"), pairs);
  mutable_state("squared_errors") += pairs.diff().square().sum();
}

at::Tensor R2Score::evaluate() const {
  const Moments moments = Moments::unpack(state("moments"));
  const at::Tensor& errors = state("squared_errors");
  const at::Tensor spread = moments.products[1][1];
  const at::Tensor score = at::where(spread == 0, errors == 0, 1 - errors / spread);
  return at::where((moments.weight[0] < 2) | errors.isnan(), std::nan(""), score);
}

PearsonCorrCoef::PearsonCorrCoef() { add_state("moments", Moments::none(), merge_all); }

void PearsonCorrCoef::accumulate(const MetricInputs& inputs) {
  add_pairs(mutable_state("moments"), pairs_of(inputs, device()));
}

at::Tensor PearsonCorrCoef::evaluate() const {
  return Moments::unpack(state("moments")).correlation();
}

void SpearmanCorrCoef::accumulate(const MetricInputs& inputs) {
  append("pairs", pairs_of(inputs, device()));
}

at::Tensor SpearmanCorrCoef::evaluate() const {
  const at::Tensor pairs = concatenated("pairs");
  if (pairs.size(0) == 0) {
    throw MetricError(
        "SpearmanCorrCoef has no samples to compute a value from. Call update() on at least one "
        "rank.");
  }
  const at::Tensor ranks =
      at::stack({ranks_of(pairs.select(1, 0)), ranks_of(pairs.select(1, 1))}, 1);
  return at::where(pairs.isnan().any(), std::nan(""), Moments::of(ranks).correlation());
}

}  // namespace lockstep::metrics
