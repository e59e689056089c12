#include "lockstep/framework/layers/split.h"

#include <numeric>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/functional/embedding.h>
#include <torch/nn/functional/linear.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/layers/internal/normalizers.h"

namespace lockstep {
namespace {

using internal::TensorRanks;
using torch::autograd::variable_list;

at::Tensor summed(const at::Tensor& part, const Communicator& ranks, std::string_view purpose) {
  at::Tensor sum = part.clone(at::MemoryFormat::Contiguous);
  ranks.all_reduce(sum, Communicator::Op::SUM, purpose, {});
  return sum;
}

/// All ranks go on with the same sum, so each has the whole gradient of its part.
struct SumOfParts : torch::autograd::Function<SumOfParts> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& part,
                            const Communicator& ranks) {
    return summed(part, ranks, "split activations");
  }
  static variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                const variable_list& gradients) {
    return {gradients[0], at::Tensor()};
  }
};

/// The other way round: each rank uses a whole tensor for its own part of the work.
at::Tensor entered(const at::Tensor& whole, const Communicator& ranks) {
  if (!whole.requires_grad() || !at::GradMode::is_enabled()) return whole;
  at::Tensor alias = whole.alias();
  alias.register_hook([ranks](const at::Tensor& gradient) {
    return gradient.defined() ? summed(gradient, ranks, "split gradients") : gradient;
  });
  return alias;
}

at::Tensor all_tokens(const at::Tensor& own, const Communicator& ranks, std::string_view purpose) {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] *= ranks.world_size();
  at::Tensor all = at::empty(sizes, own.options());
  ranks.start_all_gather(all, own.contiguous(), purpose, {}).wait();
  return all;
}

int64_t tokens_of_each(const at::Tensor& whole, const Communicator& ranks) {
  if (whole.dim() > 1 && whole.size(0) % ranks.world_size() == 0)
    return whole.size(0) / ranks.world_size();
  throw MisconfigurationError(
      fmt::format("The mesh's tensor is {}, which does not divide the tokens of a tensor of {}.",
                  ranks.world_size(), c10::str(whole.sizes())));
}

at::Tensor own_sum(const at::Tensor& part, const Communicator& ranks, std::string_view purpose) {
  at::Tensor own =
      at::empty(part.narrow(0, 0, tokens_of_each(part, ranks)).sizes(), part.options());
  ranks.start_reduce_scatter(own, part.contiguous(), purpose, {}).wait();
  return own;
}

at::Tensor own_share(const at::Tensor& whole, const Communicator& ranks,
                     std::string_view /*purpose*/) {
  const int64_t count = tokens_of_each(whole, ranks);
  return whole.narrow(0, ranks.rank() * count, count).clone();
}

/// Goes between all tokens and a rank's own, one way in the forward pass and back in the backward.
template <auto kForward, auto kBackward>
struct Regrouped : torch::autograd::Function<Regrouped<kForward, kBackward>> {
  struct Ranks : torch::CustomClassHolder {
    Communicator all;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& tensor,
                            const Communicator& ranks) {
    const auto kept = c10::make_intrusive<Ranks>();
    kept->all = ranks;
    context->saved_data["ranks"] = c10::IValue::make_capsule(kept);
    return kForward(tensor, ranks, "split activations");
  }
  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) {
    const auto& kept = static_cast<const Ranks&>(*context->saved_data["ranks"].toCapsule());
    return {kBackward(gradients[0], kept.all, "split gradients"), at::Tensor()};
  }
};

void require_in_vocabulary(const at::Tensor& fits, const char* message) {
  at::_assert_async(fits.all(), message);
}

/// Null unless the layers are divided. Then `features` must be the output of one.
std::shared_ptr<TensorRanks> ranks_that_split(const at::Tensor& features, const char* function) {
  auto split = internal::placed_tensor_ranks().lock();
  if (!split || split->widths.contains(features.size(-1))) return split;
  throw MisconfigurationError(
      fmt::format("{} takes the output of a SplitLinear's columns, but none gives this rank {} "
                  "features.",
                  function, features.size(-1)));
}

/// Every rank's number of features, on their device, so that the host need not wait for it.
at::Tensor all_widths(const at::Tensor& features, const Communicator& ranks) {
  const auto options = at::dtype(at::kLong).device(features.device());
  at::Tensor widths = at::empty({ranks.world_size()}, options);
  ranks.start_all_gather(widths, at::full({1}, features.size(-1), options), "split sizes", {})
      .wait();
  return widths;
}

}  // namespace

std::weak_ptr<TensorRanks>& internal::placed_tensor_ranks() {
  thread_local std::weak_ptr<TensorRanks> ranks;
  return ranks;
}

SplitLinearImpl::SplitLinearImpl(const torch::nn::LinearOptions& given, SplitOptions split)
    : LinearImpl(given), split_(split) {
  const int64_t features = split.rows ? given.in_features() : given.out_features();
  internal::require(split.heads == 0 || (split.heads > 0 && features % split.heads == 0), "heads",
                    split.heads, fmt::format("a divisor of the {} features", features));
}

void SplitLinearImpl::tie_to(const at::Tensor& other) {
  if (other.sizes() != weight.sizes()) {
    throw MisconfigurationError(fmt::format("A weight of shape {} cannot be tied to one of {}.",
                                            c10::str(weight.sizes()), c10::str(other.sizes())));
  }
  parameters_.erase("weight");
  weight = other;
}

std::vector<internal::Cut> SplitLinearImpl::cuts() const {
  std::vector<internal::Cut> cuts{{weight, split_.rows ? 1 : 0, split_.heads}};
  if (bias.defined() && !split_.rows) cuts.push_back({bias, 0, split_.heads});
  return cuts;
}

at::Tensor SplitLinearImpl::forward(const at::Tensor& input) {
  if (!tensor_ranks) return LinearImpl::forward(input);
  TensorRanks& split = *tensor_ranks;
  if (split_.rows) {
    split.forget_input();
    const at::Tensor part = torch::nn::functional::linear(input, weight);
    at::Tensor sum = split_.tokens ? Regrouped<own_sum, all_tokens>::apply(part, split.ranks)
                                   : SumOfParts::apply(part, split.ranks);
    if (!bias.defined()) return sum;
    return sum + (split_.tokens ? entered(bias, split.ranks) : bias).to(sum.scalar_type());
  }
  const auto enter = [&] {
    return split_.tokens ? Regrouped<all_tokens, own_sum>::apply(input, split.ranks)
                         : entered(input, split.ranks);
  };
  if (!at::GradMode::is_enabled()) return LinearImpl::forward(enter());
  if (!input.is_same(split.last_input) || input._version() != split.last_version) {
    split.last_version = input._version();
    split.last_input = input;
    split.last_entered = enter();
  }
  return LinearImpl::forward(split.last_entered);
}

std::vector<internal::Cut> SplitEmbeddingImpl::cuts() const {
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse()) {
    throw MisconfigurationError(
        "A SplitEmbedding cannot be divided with max_norm, scale_grad_by_freq or sparse.");
  }
  return {{weight, 0}};
}

at::Tensor SplitEmbeddingImpl::forward(const at::Tensor& indices) {
  if (!tensor_ranks) return EmbeddingImpl::forward(indices);
  const Communicator& ranks = tensor_ranks->ranks;
  const int64_t vocabulary = options.num_embeddings();
  require_in_vocabulary(indices.ge(0).logical_and(indices.lt(vocabulary)),
                        "An index lies outside the embedding's vocabulary.");
  const int64_t start = internal::start_of_share(vocabulary, ranks.rank(), ranks.world_size());
  const at::Tensor shifted = indices - start;
  const at::Tensor own = shifted.clamp(0, weight.size(0) - 1);
  const int64_t padding = options.padding_idx().value_or(-1) - start;
  const at::Tensor rows =
      at::embedding(weight, own, padding >= 0 && padding < weight.size(0) ? padding : -1);
  return SumOfParts::apply(rows.masked_fill(own.ne(shifted).unsqueeze(-1), 0), ranks);
}

at::Tensor split_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                               int64_t ignore_index) {
  const at::Tensor scores = logits.flatten(0, -2);
  const at::Tensor labels = targets.flatten();
  if (labels.size(0) != scores.size(0)) {
    throw MisconfigurationError(fmt::format("Logits of {} do not go with targets of {}.",
                                            c10::str(logits.sizes()), c10::str(targets.sizes())));
  }
  const at::Tensor counted = labels.ne(ignore_index);
  const auto split = ranks_that_split(logits, "split_cross_entropy");
  const Communicator ranks = split ? split->ranks : Communicator();
  const at::Tensor widths = all_widths(scores, ranks);
  require_in_vocabulary(
      labels.ge(0).logical_and(labels.lt(widths.sum())).logical_or(counted.logical_not()),
      "A target lies outside the vocabulary.");
  const at::Tensor shifted = labels - widths.narrow(0, 0, ranks.rank()).sum();
  const at::Tensor own = shifted.clamp(0, scores.size(1) - 1);
  const auto [normalizers, picked] = internal::normalizers_and_picks(scores, own);
  // One sum gives all ranks a row with each one's normalizer, and a last row with the targets'
  // scores.
  std::vector<at::Tensor> rows(ranks.world_size() + 1, at::zeros_like(normalizers));
  rows[ranks.rank()] = normalizers;
  rows.back() = picked.masked_fill(own.ne(shifted), 0);
  const at::Tensor all = SumOfParts::apply(at::stack(rows), ranks);
  const at::Tensor losses = all.narrow(0, 0, ranks.world_size()).logsumexp(0) - all[-1];
  return losses.masked_fill(counted.logical_not(), 0).sum() / counted.sum().clamp_min(1);
}

at::Tensor own_tokens(const at::Tensor& whole) {
  const auto split = internal::placed_tensor_ranks().lock();
  return split ? Regrouped<own_share, all_tokens>::apply(whole, split->ranks) : whole;
}

at::Tensor join_columns(const at::Tensor& features) {
  const auto split = ranks_that_split(features, "join_columns");
  if (!split) return features;
  const Communicator& ranks = split->ranks;
  std::vector<double> widths(ranks.world_size());
  widths[ranks.rank()] = static_cast<double>(features.size(-1));
  widths = ranks.reduce_numbers(widths, Communicator::Op::SUM, "split sizes", {});
  const auto own = widths.begin() + ranks.rank();
  const auto before = static_cast<int64_t>(std::reduce(widths.begin(), own));
  const auto after = static_cast<int64_t>(std::reduce(own, widths.end())) - features.size(-1);
  return SumOfParts::apply(at::constant_pad_nd(features, {before, after}), ranks);
}

at::Tensor used_by_all_columns(const at::Tensor& whole) {
  const auto split = internal::placed_tensor_ranks().lock();
  return split ? entered(whole, split->ranks) : whole;
}

}  // namespace lockstep
