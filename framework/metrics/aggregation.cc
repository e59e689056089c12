#include "lockstep/framework/metrics/aggregation.h"

#include <limits>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::metrics {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

at::Tensor number(double value) { return at::scalar_tensor(value, at::kDouble); }

}  // namespace

Sum::Sum() { add_state("sum", number(0), Reduce::kSum); }

void Sum::accumulate(const MetricInputs& inputs) {
  const auto [values] = inputs.take<1>();
  mutable_state("sum") += values.sum(at::kDouble);
}

Mean::Mean() {
  add_state("sum", number(0), Reduce::kSum);
  add_state("weight", number(0), Reduce::kSum);
}

void Mean::accumulate(const MetricInputs& inputs) {
  if (inputs.all().size() == 1) {
    const auto [values] = inputs.take<1>();
    mutable_state("sum") += values.sum(at::kDouble);
    mutable_state("weight") += values.numel();
    return;
  }
  const auto [values, weights] = inputs.take<2>();
  if (!at::is_expandable_to(weights.sizes(), values.sizes())) {
    throw MetricError(fmt::format("Weights of shape {} do not fit values of shape {}.",
                                  weights.sizes().vec(), values.sizes().vec()));
  }
  mutable_state("sum") += (values.to(at::kDouble) * weights).sum();
  mutable_state("weight") += weights.expand(values.sizes()).sum(at::kDouble);
}

Min::Min() { add_state("min", number(kInfinity), Reduce::kMin); }

void Min::accumulate(const MetricInputs& inputs) {
  const auto [values] = inputs.take<1>();
  if (values.numel() == 0) return;
  mutable_state("min") = at::minimum(state("min"), values.min().to(device(), at::kDouble));
}

Max::Max() { add_state("max", number(-kInfinity), Reduce::kMax); }

void Max::accumulate(const MetricInputs& inputs) {
  const auto [values] = inputs.take<1>();
  if (values.numel() == 0) return;
  mutable_state("max") = at::maximum(state("max"), values.max().to(device(), at::kDouble));
}

void Cat::accumulate(const MetricInputs& inputs) {
  const auto [values] = inputs.take<1>();
  const at::Tensor rows = at::atleast_1d(values);
  if (rows.size(0) == 0) return;
  // Refused now, while the values so far can still be computed.
  const std::vector<at::Tensor>& earlier = list_state("values");
  if (!earlier.empty() && earlier.front().sizes().slice(1) != rows.sizes().slice(1)) {
    throw MetricError(fmt::format("Values of shape {} cannot follow values of shape {}.",
                                  rows.sizes().vec(), earlier.front().sizes().vec()));
  }
  append("values", rows);
}

}  // namespace lockstep::metrics
