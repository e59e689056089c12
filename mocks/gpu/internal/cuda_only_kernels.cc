// Operators, and forms of operators, that LibTorch calls only for CUDA tensors. No CPU kernel
// covers them, so they are written out here.

#include <cfloat>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/cpu_call.h"
#include "lockstep/mocks/gpu/internal/generator.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

Tensor plus(const Tensor& value, const Tensor& optional) {
  return optional.defined() ? value + optional : value;
}

/// Unlike `chunk`, this throws instead of returning fewer parts.
std::vector<Tensor> equal_parts(const Tensor& matrix, int64_t count) {
  return matrix.unflatten(1, {count, -1}).unbind(1);
}

/// Returns the hidden state, the cell state, and the activated gates for the backward pass.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& old_cell,
                                             const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  CpuCall call("aten::_thnn_fused_lstm_cell");
  Tensor gates = plus(call.lend(input_gates), call.lend_optional(input_bias)) +
                 plus(call.lend(hidden_gates), call.lend_optional(hidden_bias));
  Tensor hidden;
  Tensor cell;
  {
    const auto parts = equal_parts(gates, 4);
    const Tensor input = parts[0].sigmoid_();
    const Tensor forget = parts[1].sigmoid_();
    const Tensor candidate = parts[2].tanh_();
    const Tensor output = parts[3].sigmoid_();
    cell = forget * call.lend(old_cell) + input * candidate;
    hidden = output * cell.tanh();
  }
  return {call.adopt(std::move(hidden)), call.adopt(std::move(cell)), call.adopt(std::move(gates))};
}

/// Returns the gradients of the gates, the old cell state and either bias.
std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const OptionalTensor& hidden_gradient,
                                                      const OptionalTensor& cell_gradient,
                                                      const Tensor& old_cell, const Tensor& cell,
                                                      const Tensor& gates, bool has_bias) {
  CpuCall call("aten::_thnn_fused_lstm_cell_backward_impl");
  Tensor d_hidden = call.lend_optional(hidden_gradient);
  Tensor d_cell = call.lend_optional(cell_gradient);
  if (!d_hidden.defined() && !d_cell.defined()) return {};
  if (!d_hidden.defined()) d_hidden = at::zeros_like(d_cell);

  const auto parts = equal_parts(call.lend(gates), 4);
  const auto& [input, forget, candidate, output] = std::tie(parts[0], parts[1], parts[2], parts[3]);
  const Tensor squashed = call.lend(cell).tanh();
  d_cell = plus(at::tanh_backward(d_hidden * output, squashed), d_cell);
  Tensor d_gates = at::cat({at::sigmoid_backward(d_cell * candidate, input),
                            at::sigmoid_backward(d_cell * call.lend(old_cell), forget),
                            at::tanh_backward(d_cell * input, candidate),
                            at::sigmoid_backward(d_hidden * squashed, output)},
                           1);
  Tensor d_bias = has_bias ? d_gates.sum(0) : Tensor();
  return {call.adopt(std::move(d_gates)), call.adopt(d_cell * forget),
          call.adopt(std::move(d_bias))};
}

/// Returns the hidden state, and five terms side by side for the backward pass.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& old_hidden, const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  CpuCall call("aten::_thnn_fused_gru_cell");
  const auto from_input =
      equal_parts(plus(call.lend(input_gates), call.lend_optional(input_bias)), 3);
  const auto from_hidden =
      equal_parts(plus(call.lend(hidden_gates), call.lend_optional(hidden_bias)), 3);
  const Tensor old = call.lend(old_hidden);
  const Tensor reset = (from_input[0] + from_hidden[0]).sigmoid_();
  const Tensor update = (from_input[1] + from_hidden[1]).sigmoid_();
  const Tensor candidate = (from_input[2] + reset * from_hidden[2]).tanh_();
  return {call.adopt((old - candidate) * update + candidate),
          call.adopt(at::cat({reset, update, candidate, old, from_hidden[2]}, 1))};
}

/// Returns the gradients of gru_cell's arguments, in their order.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& hidden_gradient,
                                                                     const Tensor& terms,
                                                                     bool has_bias) {
  CpuCall call("aten::_thnn_fused_gru_cell_backward");
  const Tensor d_hidden = call.lend(hidden_gradient);
  const auto parts = equal_parts(call.lend(terms), 5);
  const auto& [reset, update, candidate, old, recurrent] =
      std::tie(parts[0], parts[1], parts[2], parts[3], parts[4]);
  const Tensor d_candidate = at::tanh_backward(d_hidden * (1 - update), candidate);
  const Tensor d_update = at::sigmoid_backward(d_hidden * (old - candidate), update);
  const Tensor d_reset = at::sigmoid_backward(d_candidate * recurrent, reset);
  Tensor d_input_gates = at::cat({d_reset, d_update, d_candidate}, 1);
  Tensor d_hidden_gates = at::cat({d_reset, d_update, d_candidate * reset}, 1);
  Tensor d_input_bias = has_bias ? d_input_gates.sum(0) : Tensor();
  Tensor d_hidden_bias = has_bias ? d_hidden_gates.sum(0) : Tensor();
  return {call.adopt(std::move(d_input_gates)), call.adopt(std::move(d_hidden_gates)),
          call.adopt(d_hidden * update), call.adopt(std::move(d_input_bias)),
          call.adopt(std::move(d_hidden_bias))};
}

/// The CPU kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& self, double probability,
                                   std::optional<bool> train) {
  CpuCall call("aten::native_dropout");
  const Tensor input = call.lend(self);
  if (!train.value_or(true)) {
    return {call.adopt(input.clone()), call.adopt(at::ones_like(input, at::kBool))};
  }
  const double kept = 1 - probability;
  Tensor mask = at::empty_like(input, at::kBool);
  mask.bernoulli_(kept, cpu_engine(call.context().default_generator()));
  Tensor scale = mask.to(input.scalar_type());
  if (kept > 0) scale.div_(kept);
  return {call.adopt(input * scale), call.adopt(std::move(mask))};
}

/// Its last dimensions as one, in at least float32.
Tensor as_rows(const Tensor& tensor, at::IntArrayRef normalized) {
  return tensor.flatten(-std::ssize(normalized)).to(at::toOpMathType(tensor.scalar_type()));
}

/// Also returns the factor of each row, which is all that the backward pass needs beside the input.
std::tuple<Tensor, Tensor> fused_rms_norm(const Tensor& self, at::IntArrayRef normalized,
                                          const OptionalTensor& weight, std::optional<double> eps) {
  CpuCall call("aten::_fused_rms_norm");
  const Tensor input = call.lend(self);
  Tensor output = as_rows(input, normalized);
  const double usual_eps = output.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  Tensor factors =
      output.square().mean(-1, /*keepdim=*/true).add_(eps.value_or(usual_eps)).rsqrt_();
  output = output * factors;
  if (const Tensor scale = call.lend_optional(weight); scale.defined()) output *= scale.flatten();
  std::vector<int64_t> sizes = input.sizes().vec();
  std::fill_n(sizes.rbegin(), normalized.size(), 1);
  output = output.reshape(input.sizes()).to(input.scalar_type());
  return {call.adopt(std::move(output)), call.adopt(factors.view(sizes))};
}

std::tuple<Tensor, Tensor> fused_rms_norm_backward(const Tensor& output_gradient,
                                                   const Tensor& self, at::IntArrayRef normalized,
                                                   const Tensor& rstd, const OptionalTensor& weight,
                                                   std::array<bool, 2> wanted) {
  CpuCall call("aten::_fused_rms_norm_backward");
  const Tensor factors = as_rows(call.lend(rstd), normalized);
  const Tensor unit = as_rows(call.lend(self), normalized) * factors;
  const Tensor given = as_rows(call.lend(output_gradient), normalized);
  const Tensor scale = call.lend_optional(weight);
  const Tensor d_unit = scale.defined() ? given * scale.flatten() : given;
  const auto like = [&](const Tensor& model, const Tensor& values) {
    return call.adopt(at::empty(model.sizes(), model.dtype()).copy_(values.reshape(model.sizes())));
  };
  return {
      wanted[0] ? like(self, (d_unit - unit * (d_unit * unit).mean(-1, true)) * factors) : Tensor(),
      wanted[1] && scale.defined() ? like(scale, (given * unit).reshape({-1, scale.numel()}).sum(0))
                                   : Tensor()};
}

// CUDA's softmax kernels can read float16 and write float32, which autocast relies on.

template <typename Operator>
Tensor softmax(const Tensor& self, int64_t dim, bool half_to_float) {
  CpuCall call(Operator::name);
  const Tensor input = call.lend(self);
  return call.adopt(Operator::call(half_to_float ? input.to(at::kFloat) : input, dim, false));
}

template <typename Operator>
Tensor softmax_backward(const Tensor& output_gradient, const Tensor& output, int64_t dim,
                        at::ScalarType input_dtype) {
  CpuCall call(Operator::name);
  Tensor gradient = Operator::call(call.lend(output_gradient), call.lend(output), dim,
                                   output_gradient.scalar_type());
  gradient = gradient.to(input_dtype);
  return call.adopt(std::move(gradient));
}

/// Answers a question of the form "should cuDNN run this?".
void decline_cudnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

}  // namespace

void register_cuda_only_kernels(torch::Library& aten) {
  register_function(aten, "_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
  register_function(aten, "_thnn_fused_lstm_cell_backward_impl", TORCH_FN(lstm_cell_backward));
  register_function(aten, "_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  register_function(aten, "_thnn_fused_gru_cell_backward", TORCH_FN(gru_cell_backward));
  register_function(aten, "_fused_rms_norm", TORCH_FN(fused_rms_norm));
  register_function(aten, "_fused_rms_norm_backward", TORCH_FN(fused_rms_norm_backward));
  register_function(aten, "native_dropout", TORCH_FN(dropout));
  register_function(aten, "_softmax", TORCH_FN(softmax<at::_ops::_softmax>));
  register_function(aten, "_log_softmax", TORCH_FN(softmax<at::_ops::_log_softmax>));
  register_function(aten, "_softmax_backward_data",
                    TORCH_FN(softmax_backward<at::_ops::_softmax_backward_data>));
  register_function(aten, "_log_softmax_backward_data",
                    TORCH_FN(softmax_backward<at::_ops::_log_softmax_backward_data>));
  for (const char* name : {"_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor",
                           "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&decline_cudnn>());
  }
}

}  // namespace lockstep::test::gpu_internal
