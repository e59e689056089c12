// Regression metrics: update(preds, target), with equal shapes. They work in float64, and are NaN
// without enough data.
//
// The errors take any shape. R2Score and the correlations take one value per sample, as [N] or
// [N, 1].
#pragma once

#include "lockstep/framework/metrics/metric.h"

namespace lockstep::metrics {

class MeanSquaredError : public MetricOf<MeanSquaredError> {
 public:
  MeanSquaredError();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("sum") / state("count"); }
};

class MeanAbsoluteError : public MetricOf<MeanAbsoluteError> {
 public:
  MeanAbsoluteError();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("sum") / state("count"); }
};

/// For a constant target it is 1 if the predictions are exact, and otherwise 0.
class R2Score : public MetricOf<R2Score> {
 public:
  R2Score();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override;
};

/// NaN if either input is constant.
class PearsonCorrCoef : public MetricOf<PearsonCorrCoef> {
 public:
  PearsonCorrCoef();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override;
};

/// Pearson's correlation of the ranks, with ties sharing their mean rank. It keeps every sample,
/// and if there are none, compute() throws MetricError on all ranks.
class SpearmanCorrCoef : public MetricOf<SpearmanCorrCoef> {
 public:
  SpearmanCorrCoef() { add_list_state("pairs"); }

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override;
};

}  // namespace lockstep::metrics
