#include "lockstep/mocks/internal/dry/shape_rules.h"

#include <map>
#include <set>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>

namespace lockstep::test::internal {
namespace shapes {
namespace {

using at::Tensor;
using Arguments = std::span<const c10::IValue>;
using Results = torch::jit::Stack;
using Sizes = std::vector<int64_t>;

Tensor tensor(const c10::IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

Tensor shaped(const Tensor& like, at::IntArrayRef sizes, std::optional<at::ScalarType> dtype = {},
              at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::empty(sizes, at::device(at::kMeta).dtype(dtype.value_or(like.scalar_type())), format);
}

Tensor contiguous_like(const Tensor& like) { return shaped(like, like.sizes()); }

/// Channels last, if `like` has them so.
Tensor formatted_like(const Tensor& like) {
  return shaped(like, like.sizes(), {}, like.suggest_memory_format());
}

/// A backward operator's last argument says which of its three results are wanted.
Results masked(Arguments arguments, const Tensor& first, const Tensor& second,
               const Tensor& third) {
  const c10::List<bool> wanted = arguments.back().toBoolList();
  return {wanted[0] ? first : Tensor(), wanted[1] ? second : Tensor(),
          wanted[2] ? third : Tensor()};
}

/// A norm of 16-bit inputs with float32 parameters has float32 statistics.
at::ScalarType statistics_dtype(const Tensor& input, Arguments parameters) {
  for (const c10::IValue& each : parameters) {
    if (tensor(each).defined()) return tensor(each).scalar_type();
  }
  return input.scalar_type();
}

template <size_t kIndex>
Results contiguous_as(Arguments arguments) {
  return {contiguous_like(tensor(arguments[kIndex]))};
}

template <size_t kIndex>
Results formatted_as(Arguments arguments) {
  return {formatted_like(tensor(arguments[kIndex]))};
}

Results strided_as_first(Arguments arguments) { return {at::empty_like(tensor(arguments[0]))}; }

Results one_number(Arguments arguments) { return {shaped(tensor(arguments[0]), {})}; }

Results index_select(Arguments arguments) {
  const Tensor self = tensor(arguments[0]);
  Sizes sizes = self.sizes().vec();
  if (!sizes.empty())
    sizes[at::maybe_wrap_dim(arguments[1].toInt(), self.dim())] = tensor(arguments[2]).numel();
  return {shaped(self, sizes)};
}

Results embedding_backward(Arguments arguments) {
  const Tensor gradient = tensor(arguments[0]);
  return {shaped(gradient, {arguments[2].toInt(), gradient.size(-1)})};
}

Results layer_norm(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  Sizes rows = input.sizes().vec();
  const size_t normalized = arguments[1].toIntList().size();
  TORCH_CHECK(normalized <= rows.size() &&
                  input.sizes().slice(rows.size() - normalized) == arguments[1].toIntVector(),
              "A layer norm over ", arguments[1], " cannot take an input of ", input.sizes(), ".");
  std::fill_n(rows.rbegin(), normalized, 1);
  const at::ScalarType dtype = statistics_dtype(input, arguments.subspan(2, 2));
  return {contiguous_like(input), shaped(input, rows, dtype), shaped(input, rows, dtype)};
}

Results layer_norm_backward(Arguments arguments) {
  const Tensor input = tensor(arguments[1]);
  const auto of_parameter = [&] {
    return shaped(input, arguments[2].toIntVector(),
                  statistics_dtype(input, arguments.subspan(5, 2)));
  };
  return masked(arguments, contiguous_like(input), of_parameter(), of_parameter());
}

Results rms_norm(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  Sizes rows = input.sizes().vec();
  std::fill_n(rows.rbegin(), std::min(arguments[1].toIntList().size(), rows.size()), 1);
  return {contiguous_like(input), shaped(input, rows, at::toOpMathType(input.scalar_type()))};
}

Results rms_norm_backward(Arguments arguments) {
  const c10::List<bool> wanted = arguments.back().toBoolList();
  const Tensor weight = tensor(arguments[4]);
  return {wanted[0] ? contiguous_like(tensor(arguments[1])) : Tensor(),
          wanted[1] && weight.defined() ? contiguous_like(weight) : Tensor()};
}

Results batch_norm(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  const auto statistic = [&] {
    return shaped(input, {arguments[5].toBool() ? input.size(1) : 0},
                  statistics_dtype(input, arguments.subspan(1, 4)));
  };
  return {formatted_like(input), statistic(), statistic()};
}

template <size_t kWeight>
Results channel_norm_backward(Arguments arguments) {
  const Tensor input = tensor(arguments[1]);
  const auto of_parameter = [&] {
    return shaped(input, {input.size(1)}, statistics_dtype(input, arguments.subspan(kWeight, 1)));
  };
  return masked(arguments, formatted_like(input), of_parameter(), of_parameter());
}

Results group_norm(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  const auto statistic = [&] {
    return shaped(input, {arguments[3].toInt(), arguments[6].toInt()},
                  statistics_dtype(input, arguments.subspan(1, 2)));
  };
  return {formatted_like(input), statistic(), statistic()};
}

at::MemoryFormat convolution_format(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

Results convolution(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  const Tensor weight = tensor(arguments[1]);
  const bool transposed = arguments[6].toBool();
  const int64_t groups = arguments[8].toInt();
  TORCH_CHECK(input.dim() == weight.dim() && input.dim() > 2 &&
                  input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups),
              "A convolution with a weight of ", weight.sizes(), " in ", groups,
              " groups cannot take an input of ", input.sizes(), ".");
  Sizes sizes{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto setting = [&](size_t index) {
      const Sizes given = arguments[index].toIntVector();
      return given.at(given.size() == 1 ? 0 : dim - 2);
    };
    const int64_t stride = setting(3);
    const int64_t lost = setting(5) * (weight.size(dim) - 1) + 1 - 2 * setting(4);
    sizes.push_back(transposed ? (input.size(dim) - 1) * stride + lost + setting(7)
                               : (input.size(dim) - lost) / stride + 1);
  }
  return {shaped(input, sizes, {}, convolution_format(input, weight))};
}

Results convolution_backward(Arguments arguments) {
  const Tensor input = tensor(arguments[1]);
  const Tensor weight = tensor(arguments[2]);
  const at::MemoryFormat format = convolution_format(input, weight);
  return masked(arguments, shaped(input, input.sizes(), {}, format),
                shaped(weight, weight.sizes(), {}, format),
                shaped(weight, {tensor(arguments[0]).size(1)}));
}

Results adaptive_pool(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  Sizes sizes = input.sizes().vec();
  const Sizes pooled = arguments[1].toIntVector();
  TORCH_CHECK(pooled.size() < sizes.size(), "Cannot pool ", input.sizes(), " to ", pooled, ".");
  std::ranges::copy_backward(pooled, sizes.end());
  return {shaped(input, sizes, {}, input.suggest_memory_format())};
}

Results image_loss(Arguments arguments) {
  const Tensor scores = tensor(arguments[0]);
  const bool reduces = arguments[3].toInt() != at::Reduction::None;
  return {shaped(scores, reduces ? Sizes() : tensor(arguments[1]).sizes().vec()),
          shaped(scores, {})};
}

template <size_t kReduction>
Results element_loss(Arguments arguments) {
  return arguments[kReduction].toInt() == at::Reduction::None ? strided_as_first(arguments)
                                                              : one_number(arguments);
}

Results dropout(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  return {at::empty_like(input), at::empty_like(input, at::kBool)};
}

Results softmax(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  return {shaped(input, input.sizes(), arguments[2].toBool() ? at::kFloat : input.scalar_type())};
}

Results softmax_backward(Arguments arguments) {
  const Tensor gradient = tensor(arguments[0]);
  return {shaped(gradient, gradient.sizes(), arguments[3].toScalarType())};
}

template <size_t kCount>
Results variance(Arguments arguments) {
  const Tensor input = tensor(arguments[0]);
  const Sizes dims = arguments[1].isNone() ? Sizes() : arguments[1].toIntVector();
  Results results;
  while (results.size() < kCount) results.emplace_back(input.sum(dims, arguments[3].toBool()));
  return results;
}

Results log_sigmoid(Arguments arguments) {
  return {contiguous_like(tensor(arguments[0])), contiguous_like(tensor(arguments[0]))};
}

Results lstm_cell(Arguments arguments) {
  const Tensor cell = tensor(arguments[2]);
  return {contiguous_like(cell), contiguous_like(cell), contiguous_like(tensor(arguments[0]))};
}

Results lstm_cell_backward(Arguments arguments) {
  const Tensor gates = tensor(arguments[4]);
  return {contiguous_like(gates), contiguous_like(tensor(arguments[3])),
          arguments[5].toBool() ? shaped(gates, {gates.size(1)}) : Tensor()};
}

// Query, key and value are [batch, head, position, feature].

Results flash_attention(Arguments arguments) {
  const Tensor query = tensor(arguments[0]);
  return {at::empty_like(query),
          shaped(query, query.sizes().slice(0, 3), at::kFloat),
          Tensor(),
          Tensor(),
          query.size(2),
          tensor(arguments[1]).size(2),
          shaped(query, {2}, at::kLong),
          shaped(query, {}, at::kLong),
          shaped(query, {0})};
}

Results flash_attention_backward(Arguments arguments) {
  return {at::empty_like(tensor(arguments[1])), at::empty_like(tensor(arguments[2])),
          at::empty_like(tensor(arguments[3]))};
}

Tensor by_position(const Tensor& like, int64_t features) {
  return at::empty_permuted({like.size(0), like.size(1), like.size(2), features}, {0, 2, 1, 3},
                            like.options());
}

Results efficient_attention(Arguments arguments) {
  const Tensor query = tensor(arguments[0]);
  const int64_t rows = arguments[4].toBool() ? (query.size(2) + 31) / 32 * 32 : 0;
  return {by_position(query, tensor(arguments[2]).size(3)),
          shaped(query, {query.size(0), query.size(1), rows}, at::kFloat), at::zeros({}, at::kLong),
          at::zeros({}, at::kLong)};
}

Results efficient_attention_backward(Arguments arguments) {
  Results results;
  for (const c10::IValue& input : arguments.subspan(1, 3))
    results.emplace_back(by_position(tensor(input), tensor(input).size(3)));
  const Tensor bias = tensor(arguments[4]);
  results.emplace_back(arguments[10].toBoolList()[3] && bias.defined() ? contiguous_like(bias)
                                                                       : Tensor());
  return results;
}

/// By name and overload.
const std::map<std::string, ShapeRule>& rules() {
  static const std::map<std::string, ShapeRule> all{
      {"_adaptive_avg_pool2d", adaptive_pool},
      {"_adaptive_avg_pool2d_backward", formatted_as<1>},
      {"_convolution", convolution},
      {"_fused_rms_norm", rms_norm},
      {"_fused_rms_norm_backward", rms_norm_backward},
      {"_log_softmax", softmax},
      {"_log_softmax_backward_data", softmax_backward},
      {"_scaled_dot_product_efficient_attention", efficient_attention},
      {"_scaled_dot_product_efficient_attention_backward", efficient_attention_backward},
      {"_scaled_dot_product_flash_attention", flash_attention},
      {"_scaled_dot_product_flash_attention_backward", flash_attention_backward},
      {"_softmax", softmax},
      {"_softmax_backward_data", softmax_backward},
      {"_thnn_fused_lstm_cell", lstm_cell},
      {"_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
      {"binary_cross_entropy", element_loss<3>},
      {"binary_cross_entropy_backward", formatted_as<1>},
      {"convolution", convolution},
      {"convolution_backward", convolution_backward},
      {"dot", one_number},
      {"embedding_dense_backward", embedding_backward},
      {"flip", strided_as_first},
      {"glu_backward", contiguous_as<1>},
      {"huber_loss", element_loss<2>},
      {"huber_loss_backward", contiguous_as<1>},
      {"index_select", index_select},
      {"isin.Scalar_Tensor",
       [](Arguments arguments) { return Results{shaped(tensor(arguments[1]), {}, at::kBool)}; }},
      {"log_sigmoid_forward", log_sigmoid},
      {"max", one_number},
      {"min", one_number},
      {"mse_loss_backward", contiguous_as<1>},
      {"native_batch_norm", batch_norm},
      {"native_batch_norm_backward", channel_norm_backward<2>},
      {"native_dropout", dropout},
      {"native_group_norm", group_norm},
      {"native_group_norm_backward", channel_norm_backward<4>},
      {"native_layer_norm", layer_norm},
      {"native_layer_norm_backward", layer_norm_backward},
      {"nll_loss2d_backward", formatted_as<1>},
      {"nll_loss2d_forward", image_loss},
      {"roll", contiguous_as<0>},
      {"smooth_l1_loss_backward.grad_input", contiguous_as<1>},
      {"std.correction", variance<1>},
      {"std_mean.correction", variance<2>},
      {"var.correction", variance<1>},
      {"var_mean.correction", variance<2>},
  };
  return all;
}

}  // namespace
}  // namespace shapes

std::string_view plain_name_of(const c10::OperatorName& name) {
  std::string_view plain = name.name;
  if (plain.starts_with("aten::")) plain.remove_prefix(6);
  if (plain.ends_with('_') && !plain.ends_with("__")) plain.remove_suffix(1);
  return plain;
}

ShapeRule shape_rule_for(const c10::OperatorName& name) {
  if (!name.name.starts_with("aten::")) return nullptr;
  std::string key = name.name.substr(6);
  if (!name.overload_name.empty()) key += "." + name.overload_name;
  const auto found = shapes::rules().find(key);
  return found != shapes::rules().end() ? found->second : nullptr;
}

bool is_element_wise(const c10::OperatorHandle& op) {
  static const std::set<std::string_view> untagged{"_prelu_kernel",
                                                   "complex",
                                                   "elu_backward",
                                                   "floor_divide",
                                                   "gelu",
                                                   "gelu_backward",
                                                   "hardsigmoid_backward",
                                                   "hardswish",
                                                   "hardswish_backward",
                                                   "hardtanh",
                                                   "hardtanh_backward",
                                                   "leaky_relu",
                                                   "leaky_relu_backward",
                                                   "log_sigmoid_backward",
                                                   "mish_backward",
                                                   "polar",
                                                   "softplus_backward",
                                                   "where"};
  return op.hasTag(at::Tag::pointwise) || untagged.contains(plain_name_of(op.operator_name()));
}

// The CPU's kernel, on one element, says what the dtype is.
at::Tensor element_wise_result(const c10::OperatorHandle& op,
                               std::span<const c10::IValue> arguments) {
  torch::jit::Stack sample(arguments.begin(), arguments.end());
  std::vector<at::Tensor> inputs;
  for (size_t i = 0; i < sample.size(); ++i) {
    const at::Tensor given = shapes::tensor(sample[i]);
    if (!given.defined()) continue;
    const bool is_out = op.schema().arguments()[i].is_out();
    if (!is_out) inputs.push_back(given);
    if (!given.is_meta()) continue;
    sample[i] = at::ones(is_out ? shapes::Sizes{0} : shapes::Sizes(given.dim(), 1), given.dtype());
  }
  op.callBoxed(sample);
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).allow_cpu_scalars(true).add_owned_output(
      shapes::shaped(sample.front().toTensor(), {0}));
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  return config.build().output();
}

}  // namespace lockstep::test::internal
