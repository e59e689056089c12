// Checks the inputs of a classification metric, and lays them out with a row for each sample.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "lockstep/framework/metrics/classification_options.h"
#include "lockstep/framework/metrics/inputs.h"

namespace lockstep::internal {

/// Returns `options`, or throws MisconfigurationError.
metrics::ClassificationOptions checked(const metrics::ClassificationOptions& options);

struct Labels {
  at::Tensor values;  ///< int64, each in range, even where it is ignored.
  at::Tensor kept;    ///< bool, false where it is ignored. Undefined without an ignore_index.
};

/// Throws MetricError, if `validate`, for a value that is neither below `count` nor ignored.
Labels read_labels(std::string_view what, const at::Tensor& labels, int64_t count,
                   std::optional<int64_t> ignore_index, bool validate);

struct Samples {
  /// Floating-point scores: [N, C], [N, L], or [N, 1] if binary. Or else int64 labels like
  /// `target`.
  at::Tensor preds;
  Labels target;  ///< [N] if multiclass, and otherwise like `preds`.
};

Samples read_samples(const MetricInputs& inputs, const metrics::ClassificationOptions& options);

/// Such as "float32[8, 10]".
std::string describe(const at::Tensor& tensor);

}  // namespace lockstep::internal
