#include "lockstep/framework/metrics/perplexity.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/metrics/internal/labels.h"

namespace lockstep::metrics {

Perplexity::Perplexity(const PerplexityOptions& options) : options_(options) {
  add_state("surprise", at::zeros({}, at::kDouble), Reduce::kSum);
  add_state("tokens", at::zeros({}, at::kLong), Reduce::kSum);
}

void Perplexity::accumulate(const MetricInputs& inputs) {
  const auto [logits, target] = inputs.take<2>();
  if (!logits.is_floating_point() || target.is_floating_point() || logits.dim() == 0 ||
      logits.size(-1) == 0 || logits.sizes().slice(0, logits.dim() - 1) != target.sizes()) {
    throw MetricError(fmt::format(
        "Expected logits [..., vocabulary] and integer tokens [...], but got {} and {}.",
        internal::describe(logits), internal::describe(target)));
  }
  const auto [tokens, kept] = internal::read_labels("target", target.to(device()), logits.size(-1),
                                                    options_.ignore_index, options_.validate_args);
  const at::Tensor log_likelihoods =
      logits.log_softmax(-1, at::promote_types(logits.scalar_type(), at::kFloat))
          .gather(-1, tokens.unsqueeze(-1))
          .squeeze(-1);
  if (kept.defined()) {
    mutable_state("surprise") -= at::where(kept, log_likelihoods, 0).sum(at::kDouble);
    mutable_state("tokens") += kept.sum();
  } else {
    mutable_state("surprise") -= log_likelihoods.sum(at::kDouble);
    mutable_state("tokens") += tokens.numel();
  }
}

}  // namespace lockstep::metrics
