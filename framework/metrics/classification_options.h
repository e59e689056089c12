// What the classification metrics take: update(preds, target), in the shapes of one of three tasks.
//
//   Task        Chosen by      preds                                   target
//   binary      neither count  [...] scores, or integers 0 and 1       [...] of 0 and 1
//   multiclass  num_classes    [N, C, ...] scores, or [N, ...] classes [N, ...] classes
//   multilabel  num_labels     [N, L, ...] as for binary               [N, L, ...] of 0 and 1
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep::metrics {

/// How the classes or labels make one value.
enum class Average {
  kMicro,     ///< Their samples are pooled.
  kMacro,     ///< The mean of their values.
  kWeighted,  ///< That mean, weighted by how often each is the target.
  kNone,      ///< A value for each.
};

struct ClassificationOptions {
  std::optional<int64_t> num_classes;
  std::optional<int64_t> num_labels;
  /// By default kMacro for Auroc and AveragePrecision, and otherwise kMicro. A binary task has
  /// none.
  std::optional<Average> average;
  /// A probability above this is a positive prediction.
  double threshold = 0.5;
  /// Targets with this value are left out.
  std::optional<int64_t> ignore_index;
  /// Whether scores are logits. By default they are if any, in any update on any rank, lies outside
  /// [0, 1].
  std::optional<bool> logits;
  /// If false, an update never waits for a GPU, and a label out of range counts as the nearest one.
  bool validate_args = true;
};

}  // namespace lockstep::metrics
