// Classification metrics that count decisions, in int64 and in constant memory.
//
//   metrics::F1Score f1({.num_classes = 10, .average = metrics::Average::kMacro});
//   f1.update(logits, classes);
//
// Values are float64. A class's ratio of 0 to 0 is 0, and a value without any samples is NaN. A
// multiclass macro average leaves out the classes that are neither a target nor predicted.
#pragma once

#include "lockstep/framework/metrics/classification_options.h"
#include "lockstep/framework/metrics/metric.h"

namespace lockstep {
namespace internal {

/// Counts true and false positives and negatives, for each class or label.
class DecisionCounter : public Metric {
 protected:
  explicit DecisionCounter(const metrics::ClassificationOptions& options);

  struct Counts {
    at::Tensor tp, fp, fn, tn;
  };
  using Ratio = std::pair<at::Tensor, at::Tensor> (*)(const Counts&);

  /// Averages a numerator over a denominator as the options say.
  at::Tensor averaged(Ratio ratio) const;
  bool is_multiclass() const { return options_.num_classes.has_value(); }

 private:
  void accumulate(const MetricInputs& inputs) final;
  Counts counts() const;

  metrics::ClassificationOptions options_;
};

}  // namespace internal

namespace metrics {

/// The share of decisions that are right. A class's own accuracy is its recall.
class Accuracy : public MetricOf<Accuracy, internal::DecisionCounter> {
 public:
  explicit Accuracy(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor evaluate() const override;
};

class Precision : public MetricOf<Precision, internal::DecisionCounter> {
 public:
  explicit Precision(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor evaluate() const override;
};

class Recall : public MetricOf<Recall, internal::DecisionCounter> {
 public:
  explicit Recall(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor evaluate() const override;
};

class F1Score : public MetricOf<F1Score, internal::DecisionCounter> {
 public:
  explicit F1Score(const ClassificationOptions& options = {}) : MetricOf(options) {}

 private:
  at::Tensor evaluate() const override;
};

/// int64 counts by [target][prediction], or by [label][target][prediction] if multilabel.
class ConfusionMatrix : public MetricOf<ConfusionMatrix> {
 public:
  explicit ConfusionMatrix(const ClassificationOptions& options = {});

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override;

  ClassificationOptions options_;
};

}  // namespace metrics
}  // namespace lockstep
