#include "lockstep/framework/metrics/composition.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep {
namespace {

using Operand = MetricExpression::Operand;

void update_children(const torch::nn::Module& parent, const MetricInputs& inputs) {
  for (const auto& child : parent.children()) child->as<Metric>()->update(inputs);
}

}  // namespace

MetricExpression::MetricExpression(Operand left, Operand right, Function function)
    : left_number_(left.number_), right_number_(right.number_), function_(std::move(function)) {
  if (left.metric_ != nullptr) register_module("left", left.metric_->clone());
  if (right.metric_ != nullptr) register_module("right", right.metric_->clone());
  if (const Metric* first = left.metric_ != nullptr ? left.metric_ : right.metric_) {
    Accumulator::to(first->device());
    set_communicator(first->communicator());
    sync_on_compute = first->sync_on_compute;
  }
}

void MetricExpression::accumulate(const MetricInputs& inputs) { update_children(*this, inputs); }

at::Tensor MetricExpression::evaluate() const {
  const auto operands = named_children();
  const auto value = [&](const char* side, double number) {
    const auto* metric = operands.find(side);
    return metric != nullptr ? (*metric)->as<Metric>()->compute()
                             : at::full({}, number, at::dtype(at::kDouble).device(device()));
  };
  return function_(value("left", left_number_), value("right", right_number_));
}

MetricExpression operator+(Operand left, Operand right) { return {left, right, std::plus()}; }

MetricExpression operator-(Operand left, Operand right) { return {left, right, std::minus()}; }

MetricExpression operator*(Operand left, Operand right) { return {left, right, std::multiplies()}; }

MetricExpression operator/(Operand left, Operand right) {
  // Two counts would otherwise divide in float32.
  return {left, right, [](const at::Tensor& one, const at::Tensor& other) {
            return one.to(at::kDouble) / other;
          }};
}

MetricExpression operator-(const Metric& metric) { return metric * -1; }

MetricExpression pow(const Metric& base, Operand exponent) {
  return {base, exponent,
          [](const at::Tensor& one, const at::Tensor& other) { return one.pow(other); }};
}

MetricCollection::MetricCollection(std::initializer_list<Named> metrics) {
  for (const auto& [name, metric] : metrics) add(name, metric);
}

void MetricCollection::add(const std::string& name, const Metric& metric) {
  if (name.empty() || name.find('.') != std::string::npos || named_children().contains(name)) {
    throw MetricError(fmt::format(
        "A metric in a collection needs a name of its own without a dot, but got \"{}\".", name));
  }
  const std::shared_ptr<Metric> copy = register_module(name, metric.clone());
  copy->to(device());
  copy->set_communicator(communicator());
}

Metric& MetricCollection::at(const std::string& name) const {
  const auto metrics = named_children();
  if (!metrics.contains(name)) {
    throw MetricError(
        fmt::format("The collection has no metric \"{}\", only {}.", name, metrics.keys()));
  }
  return *metrics[name]->as<Metric>();
}

MetricCollection::Values MetricCollection::compute(CallSite site) {
  Values values;
  read_reduced([&] { values = compute_each(); }, site);
  return values;
}

MetricCollection::Values MetricCollection::forward(const MetricInputs& inputs) {
  Values values;
  read_batch(inputs, [&] { values = compute_each(); });
  return values;
}

std::shared_ptr<torch::nn::Module> MetricCollection::clone(
    const std::optional<at::Device>& device) const {
  const auto copy = std::make_shared<MetricCollection>(*this);
  if (device) copy->to(*device);
  return copy;
}

void MetricCollection::accumulate(const MetricInputs& inputs) { update_children(*this, inputs); }

MetricCollection::Values MetricCollection::compute_each() const {
  Values values;
  for (const auto& child : named_children()) {
    values[child.key()] = child.value()->as<Metric>()->compute();
  }
  return values;
}

}  // namespace lockstep
