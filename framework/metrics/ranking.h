// Classification metrics of how scores are ordered. They are exact, with no binning, and so keep
// every score.
//
//   metrics::Auroc auroc;
//   auroc.update(scores, labels);
//
// Values are float64, and NaN for a class with a NaN score. Multiclass tasks compare each class
// with the rest, and have no micro average. If no rank has any samples, compute() throws
// MetricError on all of them.
#pragma once

#include "lockstep/framework/metrics/classification_options.h"
#include "lockstep/framework/metrics/metric.h"

namespace lockstep {
namespace internal {

class ScoreKeeper : public Metric {
 protected:
  explicit ScoreKeeper(const metrics::ClassificationOptions& options);

  bool is_multiclass() const { return options_.num_classes.has_value(); }

 private:
  /// The value of one class or label, from its samples' scores in ascending order.
  virtual at::Tensor value_of(const at::Tensor& positives, const at::Tensor& negatives) const = 0;

  void accumulate(const MetricInputs& inputs) final;
  at::Tensor evaluate() const final;

  metrics::ClassificationOptions options_;
};

}  // namespace internal

namespace metrics {

/// The area under the ROC curve: the chance that a positive sample outscores a negative one, with
/// ties counting half. It is 0 for a class that lacks either, and averages include that 0.
class Auroc : public MetricOf<Auroc, internal::ScoreKeeper> {
 public:
  explicit Auroc(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor value_of(const at::Tensor& positives, const at::Tensor& negatives) const override;
};

/// The mean, over positive samples, of the precision at their score. Without positives it is 0 for
/// a label, and NaN for a class, which averages then leave out.
class AveragePrecision : public MetricOf<AveragePrecision, internal::ScoreKeeper> {
 public:
  explicit AveragePrecision(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor value_of(const at::Tensor& positives, const at::Tensor& negatives) const override;
};

}  // namespace metrics
}  // namespace lockstep
