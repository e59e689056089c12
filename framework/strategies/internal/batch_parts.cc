#include "lockstep/framework/strategies/internal/batch_parts.h"

#include <ATen/ATen.h>

#include "lockstep/framework/internal/require.h"

namespace lockstep::internal {

struct TokenAccess {
  static at::Tensor& of(Module& module) { return module.tokens_; }
};

Batch part_of(const Batch& batch, int64_t index, int64_t parts) {
  return batch.map([&](const at::Tensor& tensor) {
    const bool per_sample = tensor.dim() > 0 && tensor.size(0) == batch.size();
    return per_sample ? tensor.tensor_split(parts)[index] : tensor;
  });
}

double share_of(const Batch& part, const Batch& batch) {
  return batch.size() > 0 ? static_cast<double>(part.size()) / static_cast<double>(batch.size())
                          : 1;
}

Loss take_loss(Module& module, const at::Tensor& mean) {
  const at::Tensor given = std::exchange(TokenAccess::of(module), {});
  if (!given.defined() || !mean.defined()) return {mean};
  const auto options = at::dtype(at::kDouble).device(mean.device());
  const at::Tensor tokens =
      given.is_cpu() ? at::full({}, given.item(), options) : given.to(options).reshape({});
  return {mean.masked_fill(tokens == 0, 0), tokens};
}

void give_tokens(Module& module, const at::Tensor& tokens) { TokenAccess::of(module) = tokens; }

Loss join_losses(std::span<const std::pair<Loss, double>> parts) {
  Loss all;
  for (const auto& [loss, share] : parts) {
    if (loss.tokens.defined() != parts[0].first.tokens.defined()) throw_uncounted_tokens();
    const at::Tensor weighted = loss.tokens.defined() ? loss.mean * loss.tokens : loss.mean * share;
    all.mean = all.mean.defined() ? all.mean + weighted : weighted;
    if (loss.tokens.defined())
      all.tokens = all.tokens.defined() ? all.tokens + loss.tokens : loss.tokens;
  }
  if (all.tokens.defined()) {
    all.mean = (all.mean / all.tokens.masked_fill(all.tokens == 0, 1))
                   .to(parts[0].first.mean.scalar_type());
  }
  return all;
}

void throw_uncounted_tokens() {
  misconfigured(
      "count_tokens was called for some of an optimizer step's batches, but not for all. Call it "
      "in every training step.");
}

}  // namespace lockstep::internal
