// The steps of SyncBatchNorm, between which the ranks exchange statistics. LibTorch has them only
// for CUDA. Channels are dimension 1, and statistics are at least float32.

#include <optional>
#include <tuple>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "lockstep/mocks/gpu/internal/cpu_call.h"
#include "lockstep/mocks/gpu/internal/registration.h"

namespace lockstep::test::gpu_internal {
namespace {

using at::Tensor;

/// As (samples, positions, channels), against which a value for each channel broadcasts.
Tensor channels_innermost(const Tensor& input) {
  return input.unsqueeze(-1).flatten(2).transpose(1, 2).to(at::toOpMathType(input.scalar_type()));
}

Tensor laid_out_as(const Tensor& input, const Tensor& innermost) {
  return at::empty_like(input).copy_(innermost.transpose(1, 2).reshape(input.sizes()));
}

Tensor sum_per_channel(const Tensor& innermost) { return innermost.sum(at::IntArrayRef{0, 1}); }

/// Returns this rank's mean, and the inverse of its standard deviation.
std::tuple<Tensor, Tensor> local_statistics(const Tensor& input, double epsilon) {
  CpuCall call("aten::batch_norm_stats");
  auto [variance, mean] = at::var_mean(channels_innermost(call.lend(input)), at::IntArrayRef{0, 1},
                                       /*unbiased=*/false);
  return {call.adopt(std::move(mean)), call.adopt((variance + epsilon).rsqrt())};
}

/// The same for all ranks, from a row of each. It updates the running statistics.
std::tuple<Tensor, Tensor> joint_statistics(const Tensor& /*input*/, const Tensor& means,
                                            const Tensor& inverse_deviations,
                                            const std::optional<Tensor>& running_mean,
                                            const std::optional<Tensor>& running_variance,
                                            double momentum, double epsilon, const Tensor& counts) {
  CpuCall call("aten::batch_norm_gather_stats_with_counts");
  const Tensor rows = call.lend(means);
  const Tensor sizes = call.lend(counts).to(rows.scalar_type()).unsqueeze(1);
  const Tensor total = sizes.sum();
  Tensor mean = (rows * sizes).sum(0) / total;
  const Tensor spreads = call.lend(inverse_deviations).pow(-2) - epsilon + (rows - mean).square();
  const Tensor squares = (spreads * sizes).sum(0);
  const auto update = [&](const std::optional<Tensor>& running, const Tensor& value) {
    if (!running || !running->defined()) return;
    const Tensor lent = call.lend(*running, CpuCall::Access::kWrite);
    lent.copy_(lent * (1 - momentum) + value * momentum);
  };
  update(running_mean, mean);
  update(running_variance, squares / (total - 1));
  return {call.adopt(std::move(mean)), call.adopt((squares / total + epsilon).rsqrt())};
}

Tensor normalize_channels(const Tensor& input, const std::optional<Tensor>& weight,
                          const std::optional<Tensor>& bias, const Tensor& mean,
                          const Tensor& inverse_deviation, double /*epsilon*/) {
  CpuCall call("aten::batch_norm_elemt");
  const Tensor lent = call.lend(input);
  Tensor output = (channels_innermost(lent) - call.lend(mean)) * call.lend(inverse_deviation);
  if (const Tensor scale = call.lend_optional(weight); scale.defined()) output = output * scale;
  if (const Tensor shift = call.lend_optional(bias); shift.defined()) output = output + shift;
  return call.adopt(laid_out_as(lent, output));
}

/// Returns the two sums that the ranks add up, and the gradients of the weight and the bias.
std::tuple<Tensor, Tensor, Tensor, Tensor> local_gradient_sums(
    const Tensor& output_gradient, const Tensor& input, const Tensor& mean,
    const Tensor& inverse_deviation, const std::optional<Tensor>& weight, bool for_input,
    bool for_weight, bool for_bias) {
  CpuCall call("aten::batch_norm_backward_reduce");
  const Tensor gradient = channels_innermost(call.lend(output_gradient));
  const Tensor plain = sum_per_channel(gradient);
  const Tensor centred =
      sum_per_channel(gradient * (channels_innermost(call.lend(input)) - call.lend(mean)));
  const auto dtype = (weight && weight->defined() ? *weight : plain).scalar_type();
  const auto if_wanted = [&](bool wanted, const Tensor& value) {
    return wanted ? call.adopt(value.clone()) : Tensor();
  };
  return {if_wanted(for_input, plain), if_wanted(for_input, centred),
          if_wanted(for_weight, (centred * call.lend(inverse_deviation)).to(dtype)),
          if_wanted(for_bias, plain.to(dtype))};
}

Tensor input_gradient_from_sums(const Tensor& output_gradient, const Tensor& input,
                                const Tensor& mean, const Tensor& inverse_deviation,
                                const std::optional<Tensor>& weight, const Tensor& plain_sum,
                                const Tensor& centred_sum, const Tensor& counts) {
  CpuCall call("aten::batch_norm_backward_elemt");
  const Tensor lent = call.lend(input);
  const Tensor total = call.lend(counts).sum();
  const Tensor inverse = call.lend(inverse_deviation);
  const Tensor slope = inverse.square() * call.lend(centred_sum) / total;
  Tensor gradient = (channels_innermost(call.lend(output_gradient)) - call.lend(plain_sum) / total -
                     (channels_innermost(lent) - call.lend(mean)) * slope) *
                    inverse;
  if (const Tensor scale = call.lend_optional(weight); scale.defined()) gradient = gradient * scale;
  return call.adopt(laid_out_as(lent, gradient));
}

}  // namespace

void register_batch_norm_steps(torch::Library& aten) {
  register_function(aten, "batch_norm_stats", TORCH_FN(local_statistics));
  register_function(aten, "batch_norm_gather_stats_with_counts", TORCH_FN(joint_statistics));
  register_function(aten, "batch_norm_elemt", TORCH_FN(normalize_channels));
  register_function(aten, "batch_norm_backward_reduce", TORCH_FN(local_gradient_sums));
  register_function(aten, "batch_norm_backward_elemt", TORCH_FN(input_gradient_from_sums));
}

}  // namespace lockstep::test::gpu_internal
