#include "lockstep/scenarios/internal/transformer.h"

#include <torch/nn.h>

#include "lockstep/framework/layers/split.h"
#include "lockstep/framework/layers/unit.h"

namespace lockstep::test::internal {
namespace {

namespace nn = torch::nn;
using at::Tensor;

at::ScalarType at_least_float(const Tensor& x) {
  return at::promote_types(x.scalar_type(), at::kFloat);
}

struct RmsNorm : nn::Module {
  explicit RmsNorm(const TransformerShape& shape)
      : weight(register_parameter("weight", torch::ones({shape.width}))),
        eps(shape.norm_eps),
        on_own_tokens(shape.splits_tokens) {}

  Tensor forward(const Tensor& x) const {
    const Tensor scale = on_own_tokens ? used_by_all_columns(weight) : weight;
    return at::rms_norm(x, weight.sizes(), scale.to(x.scalar_type()), eps);
  }

  Tensor weight;
  double eps;
  bool on_own_tokens;
};

/// For [batch, position, head, feature].
struct Rotation {
  Tensor cos;
  Tensor sin;

  Tensor of(const Tensor& x) const {
    const auto halves = x.chunk(2, -1);
    const auto dtype = x.scalar_type();
    return x * cos.to(dtype) + at::cat({-halves[1], halves[0]}, -1) * sin.to(dtype);
  }
};

SplitLinear linear(const TransformerShape& shape, int64_t in, int64_t out, bool bias,
                   SplitOptions split = {}) {
  split.tokens = shape.splits_tokens;
  return SplitLinear(nn::LinearOptions(in, out).bias(bias), split);
}

struct Attention : nn::Module {
  explicit Attention(const TransformerShape& given) : shape(given) {}

  Tensor forward(const Tensor& x, const Rotation& rotation) {
    const auto heads = [&](const Tensor& all) {
      return all.view({-1, rotation.cos.size(0), all.size(1) / shape.head_width, shape.head_width});
    };
    const Tensor q = rotation.of(heads(q_proj(x))).transpose(1, 2);
    const Tensor k = rotation.of(heads(k_proj(x))).transpose(1, 2);
    const Tensor v = heads(v_proj(x)).transpose(1, 2);
    const double dropout = is_training() ? shape.attention_dropout : 0;
    const Tensor mixed = shape.plain_attention ? plainly(q, k, v, dropout)
                                               : at::scaled_dot_product_attention(
                                                     q, k, v, {}, dropout, true, {}, true);
    return o_proj(mixed.transpose(1, 2).flatten(2).flatten(0, 1));
  }

  Tensor plainly(const Tensor& q, const Tensor& k, const Tensor& v, double dropout) const {
    const auto for_each_query = [&](const Tensor& x) {
      return x.unsqueeze(2).expand({-1, -1, q.size(1) / k.size(1), -1, -1}).flatten(1, 2);
    };
    const Tensor later = at::ones({q.size(2), q.size(2)}, q.options().dtype(at::kBool)).triu(1);
    const Tensor scores = (q / std::sqrt(shape.head_width)).matmul(for_each_query(k).mT());
    const Tensor weights = scores.masked_fill(later, -INFINITY).softmax(-1, scores.scalar_type());
    return at::dropout(weights, dropout, true).matmul(for_each_query(v));
  }

  SplitLinear columns(const char* name, int64_t heads) {
    return register_module(name, linear(shape, shape.width, heads * shape.head_width,
                                        shape.attention_bias, {.heads = heads}));
  }

  TransformerShape shape;
  SplitLinear q_proj = columns("q_proj", shape.heads);
  SplitLinear k_proj = columns("k_proj", shape.kv_heads);
  SplitLinear v_proj = columns("v_proj", shape.kv_heads);
  SplitLinear o_proj =
      register_module("o_proj", linear(shape, shape.heads* shape.head_width, shape.width,
                                       shape.attention_bias, {.rows = true, .heads = shape.heads}));
};

struct FeedForward : nn::Module {
  explicit FeedForward(const TransformerShape& shape) {
    const auto wide = [&] { return linear(shape, shape.width, shape.ffn_width, shape.ffn_bias); };
    if (shape.gated) gate = register_module("gate_proj", wide());
    up = register_module("up_proj", wide());
    down = register_module(
        "down_proj", linear(shape, shape.ffn_width, shape.width, shape.ffn_bias, {.rows = true}));
  }

  Tensor forward(const Tensor& x) {
    if (!gate) return down(at::gelu(up(x)));
    const Tensor gated = at::silu(gate(x));
    return down(gated * up(x));
  }

  SplitLinear gate = nullptr;
  SplitLinear up = nullptr;
  SplitLinear down = nullptr;
};

struct Block : nn::Module {
  explicit Block(const TransformerShape& shape)
      : attention(register_module("self_attn", std::make_shared<Attention>(shape))),
        feed_forward(register_module("mlp", std::make_shared<FeedForward>(shape))),
        first_norm(register_module("input_layernorm", std::make_shared<RmsNorm>(shape))),
        second_norm(register_module("post_attention_layernorm", std::make_shared<RmsNorm>(shape))) {
  }

  Tensor forward(const Tensor& input, const Rotation& rotation) {
    const Tensor x = input + attention->forward(first_norm->forward(input), rotation);
    return x + feed_forward->forward(second_norm->forward(x));
  }

  std::shared_ptr<Attention> attention;
  std::shared_ptr<FeedForward> feed_forward;
  std::shared_ptr<RmsNorm> first_norm;
  std::shared_ptr<RmsNorm> second_norm;
};

struct Decoder : nn::Module {
  Decoder(const TransformerShape& shape, Recompute how)
      : splits_tokens(shape.splits_tokens),
        frequencies(at::tensor(rotary_frequencies(shape), at::kDouble)),
        embedding(register_module(
            "embed_tokens", Unit<SplitEmbedding>(nn::EmbeddingOptions(shape.vocabulary, shape.width)
                                                     .padding_idx(shape.padding_token)))) {
    const nn::ModuleList list = register_module("layers", nn::ModuleList());
    for (int64_t i = 0; i < shape.layers; ++i) list.ptr()->push_back(blocks.emplace_back(shape));
    norm = register_module("norm", Unit<RmsNorm>(shape));
    recompute(*list.ptr(), how);
  }

  Tensor forward(const Tensor& ids) {
    Tensor x = embedding(ids.flatten());  // A row for each token.
    if (splits_tokens) x = own_tokens(x);
    const auto options = at::dtype(at_least_float(x)).device(ids.device());
    const Tensor each = frequencies.to(options, /*non_blocking=*/true);
    const Tensor angles = at::arange(ids.size(1), options).view({-1, 1, 1}) * at::cat({each, each});
    const Rotation rotation{angles.cos(), angles.sin()};
    for (Unit<Block>& block : blocks) x = block(x, rotation);
    return norm(x);
  }

  bool splits_tokens;
  Tensor frequencies;  ///< No buffer, since Hugging Face's weights have none.
  Unit<SplitEmbedding> embedding;
  std::vector<Unit<Block>> blocks;
  Unit<RmsNorm> norm = nullptr;
};

}  // namespace

std::function<Tensor(const Tensor&)> add_transformer(nn::Module& owner,
                                                     const TransformerShape& shape,
                                                     Recompute recompute) {
  const auto decoder = owner.register_module("model", std::make_shared<Decoder>(shape, recompute));
  Unit<SplitLinear> head = owner.register_module(
      "lm_head", Unit<SplitLinear>(nn::LinearOptions(shape.width, shape.vocabulary).bias(false),
                                   SplitOptions{.tokens = shape.splits_tokens}));
  if (shape.tied_embeddings) head->tie_to(decoder->embedding->weight);
  for (const auto& parameter : owner.named_parameters()) {
    if (parameter->dim() == 2) nn::init::normal_(*parameter, 0, shape.initial_deviation);
    if (parameter.key().ends_with(".bias")) nn::init::zeros_(*parameter);
  }
  return [decoder, head](const Tensor& ids) mutable { return head(decoder->forward(ids)); };
}

}  // namespace lockstep::test::internal
