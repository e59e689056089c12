// CUDA's fused kernels for scaled_dot_product_attention, and its choice among them. They keep no
// matrix of scores, so a GPU's memory is linear in the length. The rules are LibTorch 2.10's for an
// A100.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/cpu_call.h"
#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace attention {
namespace {

using at::SDPBackend;
using at::Tensor;

// Query, key and value are [batch, head, position, feature].
constexpr int64_t kHeads = 1;
constexpr int64_t kLength = 2;
constexpr int64_t kFeatures = 3;

struct Request {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const std::optional<Tensor>& mask;
  bool causal;
  bool grouped;

  bool is_half() const {
    return at::isReducedFloatingType(query.scalar_type()) && query.itemsize() == 2;
  }
  bool has_mask() const { return mask && mask->defined(); }
  bool has_dense_features() const {
    return query.stride(-1) == 1 && key.stride(-1) == 1 && value.stride(-1) == 1 &&
           (!has_mask() || (mask->dim() > 0 && mask->stride(-1) == 1));
  }

  bool has_fused_shapes(bool may_be_grouped) const {
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
    if (query.size(0) != key.size(0) || query.size(0) != value.size(0)) return false;
    if (query.size(kLength) == 0 || key.size(kLength) == 0) return false;
    const int64_t heads = key.size(kHeads);
    if (query.size(kFeatures) != key.size(kFeatures) || heads != value.size(kHeads)) return false;
    return heads == query.size(kHeads) ||
           (grouped && may_be_grouped && heads > 0 && query.size(kHeads) % heads == 0);
  }

  bool has_aligned_features() const {
    const int64_t alignment = is_half() ? 8 : 4;
    const auto fits = [&](int64_t size) { return size > 0 && size % alignment == 0; };
    return fits(query.size(kFeatures)) && fits(value.size(kFeatures)) && has_dense_features();
  }

  bool suits_flash() const {
    if (!is_half() || has_mask() || !has_fused_shapes(/*may_be_grouped=*/true)) return false;
    const int64_t features = query.size(kFeatures);
    return features == value.size(kFeatures) && features > 0 && features <= 256 &&
           (features == 1 || has_dense_features()) &&
           (!causal || query.size(kLength) == key.size(kLength));
  }

  bool suits_efficient() const {
    return (is_half() || query.scalar_type() == at::kFloat) &&
           has_fused_shapes(/*may_be_grouped=*/false) && has_aligned_features();
  }

  bool suits_cudnn() const {
    return is_half() && has_fused_shapes(/*may_be_grouped=*/true) && has_aligned_features() &&
           std::max(query.size(kFeatures), value.size(kFeatures)) <= 128 &&
           !(has_mask() && mask->requires_grad());
  }
};

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
               const std::optional<Tensor>& mask, double /*dropout*/, bool causal,
               std::optional<double> /*scale*/, bool grouped) {
  const Request request{query, key, value, mask, causal, grouped};
  at::Context& flags = at::globalContext();
  for (const SDPBackend backend : flags.sDPPriorityOrder()) {
    if ((backend == SDPBackend::flash_attention && flags.userEnabledFlashSDP() &&
         request.suits_flash()) ||
        (backend == SDPBackend::efficient_attention && flags.userEnabledMemEfficientSDP() &&
         request.suits_efficient()) ||
        (backend == SDPBackend::math && flags.userEnabledMathSDP())) {
      return static_cast<int64_t>(backend);
    }
    // The memory-efficient kernel stands in for cuDNN's, which keeps as little.
    if (backend == SDPBackend::cudnn_attention && flags.userEnabledCuDNNSDP() &&
        request.suits_cudnn()) {
      return static_cast<int64_t>(SDPBackend::efficient_attention);
    }
  }
  C10_THROW_ERROR(
      Error, c10::str("No available kernel. Aborting execution. The math kernel of "
                      "scaled_dot_product_attention is turned off, and no fused one that is on "
                      "takes a query of ",
                      query.scalar_type(), " ", query.sizes(), " with keys of ", key.sizes(),
                      request.has_mask() ? " and a mask." : "."));
}

/// One call's tensors, on the CPU.
struct Inputs {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  double dropout = 0;
  int64_t seed = 0;
  /// If causal: how many keys after its own position a query still sees.
  std::optional<int64_t> diagonal;
  std::optional<double> scale;
};

struct Gradients {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
};

/// Computes in float32, a few rows of scores at a time, so that the host needs little memory too.
class Kernel {
 public:
  explicit Kernel(const Inputs& inputs)
      : in_(inputs),
        scale_(inputs.scale.value_or(1 / std::sqrt(inputs.query.size(kFeatures)))),
        query_(inputs.query.to(at::kFloat)),
        key_(for_each_head(inputs.key)),
        value_(for_each_head(inputs.value)) {
    if (inputs.dropout > 0) generator_ = at::detail::createCPUGenerator(inputs.seed);
    if (!inputs.bias.defined()) return;
    TORCH_CHECK(inputs.bias.dtype() == inputs.query.dtype(),
                "invalid dtype for bias - should match query's dtype");
    bias_ = inputs.bias.expand(shape_with(key_.size(kLength)));
  }

  std::array<int64_t, 4> shape_with(int64_t last) const {
    return {query_.size(0), query_.size(kHeads), query_.size(kLength), last};
  }

  /// Fills `output`, and returns the logarithm of each row's sum of exponentials.
  Tensor forward(const Tensor& output) {
    Tensor sums = at::empty(shape_with(1), at::kFloat);
    for_each_block([&](const auto& rows, const Tensor& scores, const Tensor& kept) {
      rows(sums).copy_(log_sums_of(scores));
      scores.sub_(rows(sums)).exp_();
      if (kept.defined()) scores.mul_(kept);
      rows(output).copy_(scores.matmul(value_));
    });
    return sums.squeeze_(-1);
  }

  Gradients backward(const Tensor& output_gradient, const Tensor& output, const Tensor& sums,
                     bool of_bias) {
    const Tensor d_output = output_gradient.to(at::kFloat);
    const Tensor expected = (d_output * output).sum(-1, /*keepdim=*/true);
    Gradients d{at::empty_like(query_), at::zeros_like(key_), at::zeros_like(value_),
                of_bias ? at::empty(bias_.sizes(), bias_.options()) : Tensor()};
    for_each_block([&](const auto& rows, const Tensor& weights, const Tensor& kept) {
      weights.sub_(sums.numel() > 0 ? rows(sums).unsqueeze(-1) : log_sums_of(weights)).exp_();
      d.value += (kept.defined() ? weights * kept : weights).mT().matmul(rows(d_output));
      Tensor d_scores = rows(d_output).matmul(value_.mT());
      if (kept.defined()) d_scores.mul_(kept);
      d_scores.sub_(rows(expected)).mul_(weights);
      if (of_bias) rows(d.bias).copy_(d_scores);
      rows(d.query).copy_(d_scores.matmul(key_).mul_(scale_));
      d.key.add_(d_scores.mT().matmul(rows(query_)), scale_);
    });
    for (Tensor* shared : {&d.key, &d.value})
      *shared = shared->unflatten(kHeads, {in_.key.size(kHeads), heads_per_key()}).sum(kHeads + 1);
    return d;
  }

 private:
  int64_t heads_per_key() const {
    return in_.query.size(kHeads) / std::max<int64_t>(in_.key.size(kHeads), 1);
  }

  Tensor for_each_head(const Tensor& shared) const {
    const Tensor values = shared.to(at::kFloat).contiguous();
    return heads_per_key() == 1 ? values : values.repeat_interleave(heads_per_key(), kHeads);
  }

  /// A row in which all is masked gets 0, and so an output of zeros.
  static Tensor log_sums_of(const Tensor& scores) {
    const Tensor sums = scores.logsumexp(-1, /*keepdim=*/true);
    return sums.masked_fill(sums.isneginf(), 0);
  }

  /// Gives `visit` a function that cuts the block's rows from a tensor, their scores, and the
  /// factors of dropout. Both passes draw the same ones.
  template <typename Visit>
  void for_each_block(const Visit& visit) {
    constexpr int64_t kMostScores = 1 << 20;
    const int64_t length = query_.size(kLength);
    const int64_t per_row = query_.size(0) * query_.size(kHeads) * key_.size(kLength);
    const int64_t height = std::max<int64_t>(kMostScores / std::max<int64_t>(per_row, 1), 16);
    for (int64_t first = 0; first < length; first += height) {
      const int64_t count = std::min(height, length - first);
      const auto rows = [&](const Tensor& all) { return all.narrow(kLength, first, count); };
      Tensor scores = rows(query_).matmul(key_.mT()).mul_(scale_);
      if (bias_.defined()) scores.add_(rows(bias_));
      if (in_.diagonal) {
        scores.masked_fill_(
            at::ones({count, key_.size(kLength)}, at::kBool).triu_(first + *in_.diagonal + 1),
            -INFINITY);
      }
      Tensor kept;
      if (generator_) {
        kept = at::empty_like(scores).bernoulli_(1 - in_.dropout, generator_);
        if (in_.dropout < 1) kept.div_(1 - in_.dropout);
      }
      visit(rows, std::move(scores), kept);
    }
  }

  const Inputs& in_;
  double scale_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor bias_;
  std::optional<at::Generator> generator_;
};

int64_t draw_seed(const CpuCall& call, double dropout) {
  if (dropout == 0) return 0;
  const at::Generator engine = cpu_engine(call.context().default_generator());
  return at::empty({}, at::kLong).random_(engine).item<int64_t>();
}

/// The memory-efficient kernel's layout, in which the heads of a position lie side by side.
Tensor empty_by_position(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty_permuted(shape, {0, kLength, kHeads, kFeatures}, dtype);
}

/// Flash attention lines the last query up with the last key.
Inputs flash_inputs(CpuCall& call, const Tensor& query, const Tensor& key, const Tensor& value,
                    double dropout, bool causal, std::optional<double> scale) {
  Inputs inputs{call.lend(query), call.lend(key), call.lend(value), {}, dropout, 0, {}, scale};
  if (causal) inputs.diagonal = key.size(kLength) - query.size(kLength);
  return inputs;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> flash(
    const Tensor& query, const Tensor& key, const Tensor& value, double dropout, bool causal,
    bool return_debug_mask, std::optional<double> scale) {
  TORCH_CHECK(query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16,
              "FlashAttention only support fp16 and bf16 data type");
  TORCH_CHECK_NOT_IMPLEMENTED(!return_debug_mask,
                              "Flash attention on a virtual GPU returns no debug mask.");
  CpuCall call("aten::_scaled_dot_product_flash_attention");
  Inputs inputs = flash_inputs(call, query, key, value, dropout, causal, scale);
  inputs.seed = draw_seed(call, dropout);
  Tensor output = at::empty_like(inputs.query);
  Tensor sums = Kernel(inputs).forward(output);
  return {call.adopt(std::move(output)),
          call.adopt(std::move(sums)),
          Tensor(),
          Tensor(),
          query.size(kLength),
          key.size(kLength),
          call.adopt(at::full({2}, inputs.seed, at::kLong)),
          call.adopt(at::zeros({}, at::kLong)),
          call.adopt(at::empty({0}, query.scalar_type()))};
}

std::tuple<Tensor, Tensor, Tensor> flash_backward(
    const Tensor& output_gradient, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& output, const Tensor& sums, const Tensor& /*query_starts*/,
    const Tensor& /*key_starts*/, int64_t /*query_length*/, int64_t /*key_length*/, double dropout,
    bool causal, const Tensor& seed, const Tensor& /*offset*/, std::optional<double> scale) {
  if (!output_gradient.defined()) return {};
  CpuCall call("aten::_scaled_dot_product_flash_attention_backward");
  Inputs inputs = flash_inputs(call, query, key, value, dropout, causal, scale);
  if (dropout > 0) inputs.seed = call.lend(seed)[0].item<int64_t>();
  const Gradients d = Kernel(inputs).backward(call.lend(output_gradient), call.lend(output),
                                              call.lend(sums), /*of_bias=*/false);
  const auto like = [&](const Tensor& input, const Tensor& gradient) {
    Tensor result = at::empty_like(input);
    result.copy_(gradient);
    return call.adopt(std::move(result));
  };
  return {like(inputs.query, d.query), like(inputs.key, d.key), like(inputs.value, d.value)};
}

/// The memory-efficient kernel lines the first query up with the first key.
Inputs efficient_inputs(CpuCall& call, const Tensor& query, const Tensor& key, const Tensor& value,
                        const std::optional<Tensor>& bias, double dropout, bool causal,
                        std::optional<double> scale) {
  Inputs inputs{call.lend(query),
                call.lend(key),
                call.lend(value),
                call.lend_optional(bias),
                dropout,
                0,
                {},
                scale};
  if (causal) inputs.diagonal = 0;
  return inputs;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient(const Tensor& query, const Tensor& key,
                                                     const Tensor& value,
                                                     const std::optional<Tensor>& bias,
                                                     bool keeps_sums, double dropout, bool causal,
                                                     std::optional<double> scale) {
  CpuCall call("aten::_scaled_dot_product_efficient_attention");
  Inputs inputs = efficient_inputs(call, query, key, value, bias, dropout, causal, scale);
  inputs.seed = draw_seed(call, dropout);
  Kernel kernel(inputs);
  Tensor output = empty_by_position(kernel.shape_with(value.size(kFeatures)), query.scalar_type());
  const Tensor sums = kernel.forward(output);
  // CUDA pads them to whole blocks of 32 rows.
  const int64_t length = query.size(kLength);
  const int64_t padding = keeps_sums ? (32 - length % 32) % 32 : -length;
  return {call.adopt(std::move(output)),
          call.adopt(at::constant_pad_nd(sums, {0, padding}, INFINITY)),
          at::scalar_tensor(inputs.seed, at::kLong), at::zeros({}, at::kLong)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& output_gradient, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& bias, const Tensor& output, const Tensor& sums, const Tensor& seed,
    const Tensor& /*offset*/, double dropout, std::array<bool, 4> wanted, bool causal,
    std::optional<double> scale) {
  if (!output_gradient.defined()) return {};
  CpuCall call("aten::_scaled_dot_product_efficient_attention_backward");
  Inputs inputs = efficient_inputs(call, query, key, value, bias, dropout, causal, scale);
  if (dropout > 0) inputs.seed = seed.item<int64_t>();
  Gradients d = Kernel(inputs).backward(call.lend(output_gradient), call.lend(output),
                                        call.lend(sums), wanted[3] && bias.defined());
  const auto by_position = [&](const Tensor& gradient) {
    Tensor result = empty_by_position(gradient.sizes(), query.scalar_type());
    result.copy_(gradient);
    return call.adopt(std::move(result));
  };
  return {by_position(d.query), by_position(d.key), by_position(d.value),
          call.adopt(std::move(d.bias))};
}

}  // namespace
}  // namespace attention

void register_attention(torch::Library& aten) {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&attention::choose);
  aten.impl("_fused_sdp_choice", TORCH_FN(attention::choose));
  register_function(aten, "_scaled_dot_product_flash_attention", TORCH_FN(attention::flash));
  register_function(aten, "_scaled_dot_product_flash_attention_backward",
                    TORCH_FN(attention::flash_backward));
  register_function(aten, "_scaled_dot_product_efficient_attention",
                    TORCH_FN(attention::efficient));
  register_function(aten, "_scaled_dot_product_efficient_attention_backward",
                    TORCH_FN(attention::efficient_backward));
}

}  // namespace lockstep::test::gpu_internal
