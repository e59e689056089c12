// The exponential of a language model's mean cross-entropy per token.
//
//   metrics::Perplexity perplexity({.ignore_index = kPadding});
//   perplexity.update(logits, tokens);  // [..., vocabulary] and [...]
#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/framework/metrics/metric.h"

namespace lockstep::metrics {

struct PerplexityOptions {
  /// Tokens with this value are left out.
  std::optional<int64_t> ignore_index;
  /// If false, an update never waits for a GPU, and a token out of range counts as the nearest one.
  bool validate_args = true;
};

/// float64, and NaN without any tokens.
class Perplexity : public MetricOf<Perplexity> {
 public:
  explicit Perplexity(const PerplexityOptions& options = {});

 private:
  void accumulate(const MetricInputs& inputs) override;
  at::Tensor evaluate() const override { return (state("surprise") / state("tokens")).exp(); }

  PerplexityOptions options_;
};

}  // namespace lockstep::metrics
