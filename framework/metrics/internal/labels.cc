#include "lockstep/framework/metrics/internal/labels.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {
namespace {

using metrics::ClassificationOptions;

// [N, C, ...] becomes [N * ..., C].
at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.movedim(1, -1).reshape({-1, tensor.size(1)});
}

[[noreturn]] void refuse(std::string_view expected, const at::Tensor& preds,
                         const at::Tensor& target) {
  throw MetricError(fmt::format("Expected {}, but got preds {} and target {}.", expected,
                                describe(preds), describe(target)));
}

std::pair<at::Tensor, at::Tensor> multiclass_rows(const at::Tensor& preds, const at::Tensor& target,
                                                  int64_t classes) {
  if (target.is_floating_point()) refuse("a target of integer classes", preds, target);
  const bool scores = preds.is_floating_point();
  const bool fit = scores
                       ? preds.dim() >= 2 && preds.size(1) == classes &&
                             target.dim() == preds.dim() - 1 && target.size(0) == preds.size(0) &&
                             target.sizes().slice(1) == preds.sizes().slice(2)
                       : preds.sizes() == target.sizes();
  if (!fit) {
    refuse(fmt::format("scores [N, {}, ...] or integer classes [N, ...] for a target [N, ...]",
                       classes),
           preds, target);
  }
  return {scores ? as_rows(preds) : preds.flatten(), target.flatten()};
}

std::pair<at::Tensor, at::Tensor> label_rows(const at::Tensor& preds, const at::Tensor& target,
                                             std::optional<int64_t> labels) {
  if (!labels) {
    if (preds.sizes() != target.sizes()) {
      refuse("equal shapes, since neither num_classes nor num_labels is set", preds, target);
    }
    return {preds.reshape({-1, 1}), target.reshape({-1, 1})};
  }
  if (preds.sizes() != target.sizes() || preds.dim() < 2 || preds.size(1) != *labels) {
    refuse(fmt::format("equal shapes [N, {}, ...]", *labels), preds, target);
  }
  return {as_rows(preds), as_rows(target)};
}

}  // namespace

std::string describe(const at::Tensor& tensor) {
  return fmt::format("{}{}", c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes().vec());
}

ClassificationOptions checked(const ClassificationOptions& options) {
  if (options.num_classes && options.num_labels) {
    throw MisconfigurationError(
        "num_classes and num_labels are both set. Set num_classes if a sample has one class, and "
        "num_labels if it can have several.");
  }
  if (options.average && !options.num_classes && !options.num_labels) {
    throw MisconfigurationError(
        "average is set, but a binary metric has nothing to average. Set num_classes or "
        "num_labels.");
  }
  const int64_t classes = options.num_classes.value_or(2);
  const int64_t labels = options.num_labels.value_or(1);
  require(classes >= 2, "num_classes", classes, "at least 2");
  require(labels >= 1, "num_labels", labels, "at least 1");
  require(options.threshold >= 0 && options.threshold <= 1, "threshold", options.threshold,
          "from 0 to 1");
  return options;
}

Labels read_labels(std::string_view what, const at::Tensor& labels, int64_t count,
                   std::optional<int64_t> ignore_index, bool validate) {
  at::Tensor given = labels.to(labels.is_floating_point() ? at::kDouble : at::kLong);
  Labels read;
  if (ignore_index) {
    read.kept = given != *ignore_index;
    given = given * read.kept;
  }
  read.values = given.to(at::kLong).clamp(0, count - 1);
  if (validate && !given.equal(read.values.to(given.scalar_type()))) {
    throw MetricError(
        fmt::format("{} holds {}, but must hold whole numbers from 0 to {}{}.", what,
                    given.masked_select(given != read.values)[0].item<double>(), count - 1,
                    ignore_index ? fmt::format(", or the ignore_index {}", *ignore_index) : ""));
  }
  return read;
}

Samples read_samples(const MetricInputs& inputs, const ClassificationOptions& options) {
  const auto [all_preds, all_targets] = inputs.take<2>();
  const auto [preds, target] = options.num_classes
                                   ? multiclass_rows(all_preds, all_targets, *options.num_classes)
                                   : label_rows(all_preds, all_targets, options.num_labels);
  const int64_t count = options.num_classes.value_or(2);
  Samples samples{
      preds, read_labels("target", target, count, options.ignore_index, options.validate_args)};
  if (!preds.is_floating_point()) {
    const at::Tensor& kept = samples.target.kept;
    samples.preds = read_labels("preds", kept.defined() ? preds * kept : preds, count, std::nullopt,
                                options.validate_args)
                        .values;
  }
  return samples;
}

}  // namespace lockstep::internal
