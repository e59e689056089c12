#include "lockstep/framework/metrics/classification.h"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>

#include "lockstep/framework/metrics/internal/labels.h"

namespace lockstep {
namespace internal {
namespace {

using metrics::Average;
using metrics::ClassificationOptions;

// A multiclass metric's counts have a row for each of these.
enum ClassRow { kRight, kPredicted, kTargeted, kClassRows };

// A binary or multilabel metric's counts are [reading][label][target][prediction]. Whether scores
// are logits is known only once all ranks' data has been seen, so they are counted under both
// readings. Deciding batch by batch would make the result depend on the split.
enum Reading { kAsProbabilities, kAsLogits, kReadings };

at::Tensor no_label_counts(const ClassificationOptions& options) {
  return at::zeros({kReadings, options.num_labels.value_or(1), 2, 2}, at::kLong);
}

at::Tensor weights_of(const Labels& target) {
  return target.kept.defined() ? target.kept.to(at::kLong) : at::ones_like(target.values);
}

at::Tensor predicted_classes(const Samples& samples) {
  // max() finds the same index as argmax(), and on the CPU is the faster of the two.
  return samples.preds.is_floating_point() ? std::get<1>(samples.preds.max(1)) : samples.preds;
}

bool suits_one_pass(const at::Tensor& scores) {
  return scores.is_cpu() && scores.scalar_type() == at::kFloat &&
         scores.numel() <= at::internal::GRAIN_SIZE;
}

// For a batch that LibTorch would not split among threads, calling its operators costs more than
// the counting itself. Like max(), this picks the first NaN, or else the first of the highest
// scores.
void count_classes_in_one_pass(const Samples& samples, const at::Tensor& counts) {
  const auto scores = samples.preds.accessor<float, 2>();
  const auto targets = samples.target.values.accessor<int64_t, 1>();
  const at::Tensor kept =
      samples.target.kept.defined() ? samples.target.kept.contiguous() : at::Tensor();
  const bool* is_kept = kept.defined() ? kept.data_ptr<bool>() : nullptr;
  auto rows = counts.accessor<int64_t, 2>();
  for (int64_t i = 0; i < scores.size(0); ++i) {
    if (is_kept != nullptr && !is_kept[i]) continue;
    int64_t predicted = 0;
    float highest = scores[i][0];
    for (int64_t each = 0; each < scores.size(1); ++each) {
      const float score = scores[i][each];
      if (std::isnan(score)) {
        predicted = each;
        break;
      }
      predicted = score > highest ? each : predicted;
      highest = std::max(highest, score);
    }
    rows[kRight][predicted] += predicted == targets[i] ? 1 : 0;
    ++rows[kPredicted][predicted];
    ++rows[kTargeted][targets[i]];
  }
}

// Counts by scattering throughout, since masks and bincount would wait for a GPU.
void count_labels(const Samples& samples, double threshold, const at::Tensor& counts,
                  at::Tensor& out_of_unit_range) {
  const auto& [preds, target] = samples;
  const at::Tensor weights = weights_of(target).t();
  const auto count = [&](Reading reading, const at::Tensor& positive) {
    const at::Tensor cells = at::add(positive, target.values, /*alpha=*/2).t();
    counts[reading].view({-1, 4}).scatter_add_(1, cells, weights);
  };
  if (!preds.is_floating_point()) {
    count(kAsProbabilities, preds);
    count(kAsLogits, preds);
    return;
  }
  count(kAsProbabilities, preds > threshold);
  count(kAsLogits, preds > std::log(threshold / (1 - threshold)));
  out_of_unit_range += (((preds < 0) | (preds > 1)).t() * weights).sum();
}

at::Tensor label_matrices(const Accumulator& metric, const ClassificationOptions& options) {
  const at::Tensor& counts = metric.state("counts");
  if (options.logits) return counts[*options.logits ? kAsLogits : kAsProbabilities];
  return at::where(metric.state("out_of_unit_range") > 0, counts[kAsLogits],
                   counts[kAsProbabilities]);
}

at::Tensor divide_or_zero(const at::Tensor& numerator, const at::Tensor& whole_denominator) {
  return numerator.to(at::kDouble) / whole_denominator.clamp_min(1);
}

}  // namespace

DecisionCounter::DecisionCounter(const ClassificationOptions& options)
    : options_(checked(options)) {
  if (is_multiclass()) {
    add_state("counts", at::zeros({kClassRows, *options.num_classes}, at::kLong), Reduce::kSum);
  } else {
    add_state("counts", no_label_counts(options), Reduce::kSum);
    add_state("out_of_unit_range", at::zeros({}, at::kLong), Reduce::kSum);
  }
}

void DecisionCounter::accumulate(const MetricInputs& inputs) {
  const Samples samples = read_samples(inputs, options_);
  const at::Tensor& counts = mutable_state("counts");
  if (!is_multiclass()) {
    return count_labels(samples, options_.threshold, counts, mutable_state("out_of_unit_range"));
  }
  if (suits_one_pass(samples.preds)) return count_classes_in_one_pass(samples, counts);
  const at::Tensor predicted = predicted_classes(samples);
  const at::Tensor& target = samples.target.values;
  const at::Tensor weights = weights_of(samples.target);
  counts[kRight].scatter_add_(0, target, weights * (predicted == target));
  counts[kPredicted].scatter_add_(0, predicted, weights);
  counts[kTargeted].scatter_add_(0, target, weights);
}

DecisionCounter::Counts DecisionCounter::counts() const {
  if (!is_multiclass()) {
    const std::vector<at::Tensor> cells = label_matrices(*this, options_).flatten(1).unbind(1);
    return {.tp = cells[3], .fp = cells[1], .fn = cells[2], .tn = cells[0]};
  }
  const std::vector<at::Tensor> rows = state("counts").unbind();
  return {.tp = rows[kRight],
          .fp = rows[kPredicted] - rows[kRight],
          .fn = rows[kTargeted] - rows[kRight],
          .tn = rows[kTargeted].sum() - rows[kTargeted] - rows[kPredicted] + rows[kRight]};
}

at::Tensor DecisionCounter::averaged(Ratio ratio) const {
  const Counts counted = counts();
  const auto& [tp, fp, fn, tn] = counted;
  const auto [numerator, denominator] = ratio(counted);
  const Average average = options_.average.value_or(Average::kMicro);
  at::Tensor value = average == Average::kMicro ? divide_or_zero(numerator.sum(), denominator.sum())
                                                : divide_or_zero(numerator, denominator);
  if (average == Average::kMacro || average == Average::kWeighted) {
    const at::Tensor weights = average == Average::kWeighted ? tp + fn
                               : is_multiclass()             ? tp + fp + fn > 0
                                                             : at::ones_like(tp);
    value = divide_or_zero((value * weights).sum(), weights.sum());
  }
  return at::where((tp + fp + fn + tn).sum() > 0, value, std::nan(""));
}

}  // namespace internal

namespace metrics {

at::Tensor Accuracy::evaluate() const {
  if (is_multiclass())
    return averaged([](const Counts& n) { return std::pair(n.tp, n.tp + n.fn); });
  return averaged(
      [](const Counts& n) { return std::pair(n.tp + n.tn, n.tp + n.tn + n.fp + n.fn); });
}

at::Tensor Precision::evaluate() const {
  return averaged([](const Counts& n) { return std::pair(n.tp, n.tp + n.fp); });
}

at::Tensor Recall::evaluate() const {
  return averaged([](const Counts& n) { return std::pair(n.tp, n.tp + n.fn); });
}

at::Tensor F1Score::evaluate() const {
  return averaged([](const Counts& n) { return std::pair(2 * n.tp, 2 * n.tp + n.fp + n.fn); });
}

ConfusionMatrix::ConfusionMatrix(const ClassificationOptions& options)
    : options_(internal::checked(options)) {
  if (const auto classes = options.num_classes) {
    add_state("counts", at::zeros({*classes, *classes}, at::kLong), Reduce::kSum);
  } else {
    add_state("counts", internal::no_label_counts(options), Reduce::kSum);
    add_state("out_of_unit_range", at::zeros({}, at::kLong), Reduce::kSum);
  }
}

void ConfusionMatrix::accumulate(const MetricInputs& inputs) {
  const internal::Samples samples = internal::read_samples(inputs, options_);
  const at::Tensor& counts = mutable_state("counts");
  if (!options_.num_classes) {
    return internal::count_labels(samples, options_.threshold, counts,
                                  mutable_state("out_of_unit_range"));
  }
  const at::Tensor cells =
      at::add(internal::predicted_classes(samples), samples.target.values, *options_.num_classes);
  counts.view(-1).scatter_add_(0, cells, internal::weights_of(samples.target));
}

at::Tensor ConfusionMatrix::evaluate() const {
  if (options_.num_classes) return state("counts");
  const at::Tensor matrices = internal::label_matrices(*this, options_);
  return options_.num_labels ? matrices : matrices[0];
}

}  // namespace metrics
}  // namespace lockstep
