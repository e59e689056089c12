#include "lockstep/framework/layers/internal/normalizers.h"

#include <cmath>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

namespace lockstep::internal {
namespace {

at::ScalarType wide_dtype(const at::Tensor& scores) {
  return at::promote_types(scores.scalar_type(), at::kFloat);
}

/// Gives `visit` a function that cuts some rows from a tensor.
template <typename Visit>
void for_each_few_rows(const at::Tensor& scores, const Visit& visit) {
  constexpr int64_t kMostScores = 1 << 27;
  const int64_t height = std::max<int64_t>(kMostScores / std::max<int64_t>(scores.size(1), 1), 1);
  for (int64_t first = 0; first < scores.size(0); first += height)
    visit([&](const at::Tensor& all) { return all.slice(0, first, first + height); });
}

struct NormalizersAndPicks : torch::autograd::Function<NormalizersAndPicks> {
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(torch::autograd::AutogradContext* context, const at::Tensor& scores,
                         const at::Tensor& places) {
    const at::ScalarType wide = wide_dtype(scores);
    // logsumexp makes several passes. The best score less its log-probability is the same.
    const auto [best, place] = scores.max(1, /*keepdim=*/true);
    // A rank's whole share of a row may be ruled out, as padding is. Its softmax is then NaN.
    const at::Tensor ruled_out = best.eq(-INFINITY);
    context->save_for_backward({scores, places, ruled_out});
    const at::Tensor normalizers = best.to(wide);
    for_each_few_rows(scores, [&](const auto& rows) {
      rows(normalizers).sub_(rows(scores).log_softmax(1, wide).gather(1, rows(place)));
    });
    return {normalizers.masked_fill_(ruled_out, -INFINITY), scores.gather(1, places).to(wide)};
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& given) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& scores = saved[0];
    at::Tensor gradient = at::empty(scores.sizes(), scores.options());
    for_each_few_rows(scores, [&](const auto& rows) {
      at::Tensor part = rows(scores).softmax(1, wide_dtype(scores));
      part = at::GradMode::is_enabled() ? part * rows(given[0]) : part.mul_(rows(given[0]));
      rows(gradient).copy_(part.scatter_add_(1, rows(saved[1]), rows(given[1])));
    });
    return {gradient.masked_fill_(saved[2], 0), at::Tensor()};
  }
};

}  // namespace

std::pair<at::Tensor, at::Tensor> normalizers_and_picks(const at::Tensor& scores,
                                                        const at::Tensor& places) {
  const auto both = NormalizersAndPicks::apply(scores, places.unsqueeze(1));
  return {both[0].squeeze(1), both[1].squeeze(1)};
}

}  // namespace lockstep::internal
