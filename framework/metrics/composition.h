// Metrics made of other metrics. Each holds copies of its parts, gives every update to all of them,
// and syncs them together for the price of one.
//
//   auto error_rate = 1 - metrics::Accuracy({.num_classes = 10});
//   MetricCollection scores{{"accuracy", metrics::Accuracy()}, {"auroc", metrics::Auroc()}};
//   scores.update(preds, target);
//   scores.compute().at("auroc");
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>

#include "lockstep/framework/metrics/metric.h"

namespace lockstep {

/// A function of the values of two metrics, or of a metric and a number.
class MetricExpression : public MetricOf<MetricExpression> {
 public:
  class Operand {
   public:
    Operand(const Metric& metric) : metric_(&metric) {}
    Operand(double number) : number_(number) {}

   private:
    friend class MetricExpression;

    const Metric* metric_ = nullptr;
    double number_ = 0;
  };
  using Function = std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>;

  /// Takes its device, communicator and sync_on_compute from the first metric.
  MetricExpression(Operand left, Operand right, Function function);

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override;

  double left_number_;
  double right_number_;
  Function function_;
};

MetricExpression operator+(MetricExpression::Operand left, MetricExpression::Operand right);
MetricExpression operator-(MetricExpression::Operand left, MetricExpression::Operand right);
MetricExpression operator*(MetricExpression::Operand left, MetricExpression::Operand right);
MetricExpression operator/(MetricExpression::Operand left, MetricExpression::Operand right);
MetricExpression operator-(const Metric& metric);
MetricExpression pow(const Metric& base, MetricExpression::Operand exponent);

/// Metrics by name, which take the same inputs.
class MetricCollection : public Accumulator {
 public:
  struct Named {
    std::string name;
    const Metric& metric;
  };
  using Values = std::map<std::string, at::Tensor>;

  MetricCollection() = default;
  MetricCollection(std::initializer_list<Named> metrics);

  /// The copy takes the collection's device and communicator. Throws MetricError if the name is
  /// taken, is empty or has a dot.
  void add(const std::string& name, const Metric& metric);
  /// Throws MetricError if there is none.
  Metric& at(const std::string& name) const;

  /// As Metric's, for each metric.
  Values compute(CallSite site = std::source_location::current());
  template <MetricInput... Inputs>
  Values forward(const Inputs&... inputs) {
    return forward(MetricInputs(inputs...));
  }
  Values forward(const MetricInputs& inputs);

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

 private:
  void accumulate(const MetricInputs& inputs) override;
  Values compute_each() const;
};

}  // namespace lockstep
