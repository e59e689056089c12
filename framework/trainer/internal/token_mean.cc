#include "lockstep/framework/trainer/internal/token_mean.h"

#include <set>

#include <ATen/ATen.h>

#include "lockstep/framework/strategies/internal/batch_parts.h"

namespace lockstep::internal {
namespace {

// Keeps a sum's gradients near a mean's, as float16 needs. A power of two rounds nothing.
constexpr double kUsualTokens = 1024;

/// Gradients are averaged over the ranks, so this is what a rank's sum is to be divided by.
at::Tensor tokens_per_rank(const at::Tensor& own, const Communicator& data, CallSite site) {
  const at::Tensor all = at::zeros({}, at::dtype(at::kDouble).device(data.device()));
  if (own.defined()) all.add_(own.to(all.device()));
  data.all_reduce(all, Communicator::Op::SUM, "number of tokens", site);
  return all.masked_fill(all == 0, 1) / data.world_size();
}

at::Tensor times(const at::Tensor& loss, const at::Tensor& factor) {
  return loss * factor.to(loss.device(), at::promote_types(loss.scalar_type(), at::kFloat));
}

}  // namespace

at::Tensor TokenMean::weigh(const Loss& loss, double parts) {
  if (loss.tokens.defined()) return times(loss.mean, loss.tokens / kUsualTokens);
  return loss.mean.defined() && parts != 1 ? loss.mean / parts : loss.mean;
}

at::Tensor TokenMean::weigh_at_once(const Loss& loss, const Communicator& data) {
  if (!loss.tokens.defined()) return loss.mean;
  return times(loss.mean, loss.tokens.to(data.device()) / tokens_per_rank(loss.tokens, data, {}));
}

void TokenMean::count(const Loss& loss) {
  has_uncounted_ |= loss.mean.defined() && !loss.tokens.defined();
  if (loss.tokens.defined()) tokens_ = tokens_.defined() ? tokens_ + loss.tokens : loss.tokens;
}

void TokenMean::finish(bool counted, const Optimizers& optimizers, const Communicator& data,
                       CallSite site) {
  const TokenMean step = std::exchange(*this, {});
  if (!counted) return;
  if (step.has_uncounted_) throw_uncounted_tokens();
  scale_gradients(optimizers, kUsualTokens / tokens_per_rank(step.tokens_, data, site));
}

void scale_gradients(const Optimizers& optimizers, const at::Tensor& factor) {
  std::set<const void*> seen;
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    for (const at::Tensor& each : parameters_of(*optimizer)) {
      if (each.grad().defined() && each.numel() > 0 &&
          seen.insert(each.unsafeGetTensorImpl()).second)
        each.grad().detach().mul_(factor);
    }
  }
}

}  // namespace lockstep::internal
