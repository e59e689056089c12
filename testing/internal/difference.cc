#include "lockstep/testing/internal/difference.h"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace lockstep::test::internal {
namespace {

double length_of(const at::Tensor& tensor) { return tensor.norm().item<double>(); }

/// The relative spacing of its numbers if it has 16 bits, or else 0.
double spacing_of(at::ScalarType dtype) {
  return dtype == at::kBFloat16 ? 0x1p-7 : dtype == at::kHalf ? 0x1p-10 : 0;
}

double spacing_of(PrecisionKind precision) {
  return spacing_of(precision == PrecisionKind::kBFloat16Mixed  ? at::kBFloat16
                    : precision == PrecisionKind::kFloat16Mixed ? at::kHalf
                                                                : at::kFloat);
}

double mean_gradient_size(const History& history) {
  double sum = 0;
  int64_t elements = 0;
  for (const auto& [name, tensor] : history.tensors) {
    if (!tensor.gradient_size.defined()) continue;
    sum += tensor.gradient_size.sum().item<double>();
    elements += tensor.gradient_size.numel();
  }
  return sum / static_cast<double>(std::max<int64_t>(elements, 1));
}

// Rounding spoils a share of each update, however small or large the weights are. That share goes
// with the root of the spacing, since a few roundings flip a ReLU or the sign of one of Adam's
// steps.
bool is_rounding(const Difference& difference, const TensorHistory& history, double spacing,
                 double spacing_of_weights, double usual_gradient) {
  at::Tensor error = difference.actual - difference.wanted;
  // Adam takes full steps on a gradient that is all rounding, as that of a bias before a norm.
  if (const at::Tensor& size = history.gradient_size; size.defined())
    error = error.masked_fill((size > 0) & (size < 4 * spacing * usual_gradient), 0);
  // In a small tensor, one such flip is more than its share.
  constexpr int64_t kFewestToSpareOne = 8;
  if (error.numel() >= kFewestToSpareOne && error.isfinite().all().item<bool>()) {
    error = error.flatten();
    const at::Tensor worst = error.abs().argmax();
    if (error[worst].square().item<double>() <= history.squared_steps) error[worst].zero_();
  }
  return length_of(error) <= 2 * std::sqrt(spacing * history.squared_steps) +
                                 spacing_of_weights * length_of(difference.wanted);
}

}  // namespace

std::vector<Difference> find_differences(const Report& actual, const Report& wanted,
                                         const History& history, const Tolerance& tolerance) {
  double spacing = tolerance.precision ? spacing_of(*tolerance.precision) : 0;
  for (const auto& [name, tensor] : wanted.weights) {
    const auto found = history.tensors.find(name);
    if (tolerance.precision && found != history.tensors.end() && found->second.squared_steps > 0)
      spacing = std::max(spacing, spacing_of(tensor.scalar_type()));
  }
  const double usual_gradient = mean_gradient_size(history);

  const std::map<std::string, at::Tensor> theirs(wanted.weights.begin(), wanted.weights.end());
  std::vector<Difference> differences;
  for (const auto& [name, tensor] : actual.weights) {
    Difference each{name, tensor.to(at::kDouble), theirs.at(name).to(at::kDouble)};
    if (each.actual.allclose(each.wanted, tolerance.rtol, tolerance.atol, /*equal_nan=*/true))
      continue;
    if (spacing > 0 && tensor.is_floating_point() && history.tensors.contains(name) &&
        is_rounding(each, history.tensors.at(name), spacing, spacing_of(tensor.scalar_type()),
                    usual_gradient)) {
      continue;
    }
    differences.push_back(std::move(each));
  }
  std::ranges::stable_partition(differences, [&](const Difference& each) {
    return history.tensors.contains(each.name) && history.tensors.at(each.name).is_buffer;
  });
  return differences;
}

std::string describe(const std::vector<Difference>& differences) {
  const Difference& first = differences.front();
  std::string text = fmt::format("{} by {:.3g}", first.name,
                                 (first.actual - first.wanted).abs().max().item<double>());
  if (differences.size() > 1) text += fmt::format(", and in {} more", differences.size() - 1);
  return text;
}

std::optional<double> ratio_of_updates(const Difference& difference, const TensorHistory& history) {
  const at::Tensor& before = history.before_last_step;
  if (!before.defined() || before.sizes() != difference.wanted.sizes()) return std::nullopt;
  const at::Tensor actual = difference.actual - before;
  const at::Tensor wanted = difference.wanted - before;
  const auto ratio = ((actual * wanted).sum() / wanted.square().sum()).item<double>();
  if (length_of(actual - ratio * wanted) <= 0.1 * length_of(actual)) return ratio;
  return std::nullopt;
}

}  // namespace lockstep::test::internal
