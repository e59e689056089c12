// Metrics of plain values: update(values), with a number or a tensor of any shape. All but Cat work
// in float64, and a NaN among the values makes the result NaN.
#pragma once

#include "lockstep/framework/metrics/metric.h"

namespace lockstep::metrics {

class Sum : public MetricOf<Sum> {
 public:
  Sum();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("sum"); }
};

/// Also takes update(values, weights), with weights that broadcast to the values. NaN without data.
class Mean : public MetricOf<Mean> {
 public:
  Mean();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("sum") / state("weight"); }
};

/// Infinity without data.
class Min : public MetricOf<Min> {
 public:
  Min();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("min"); }
};

/// Minus infinity without data.
class Max : public MetricOf<Max> {
 public:
  Max();

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return state("max"); }
};

/// All values, joined along their first dimension: rank 0's in the order given, then rank 1's.
class Cat : public MetricOf<Cat> {
 public:
  Cat() { add_list_state("values"); }

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return concatenated("values"); }
};

}  // namespace lockstep::metrics
