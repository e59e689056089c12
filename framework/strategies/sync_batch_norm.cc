#include "lockstep/framework/strategies/sync_batch_norm.h"

#include <ATen/ATen.h>
#include <ATen/ops/batch_norm_native.h>
#include <ATen/ops/instance_norm_native.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "lockstep/framework/strategies/internal/lone_sample.h"

namespace lockstep {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Maybe = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Recomputation runs a forward pass inside the backward pass.
Group current_group() {
  const Group* group = internal::Inherited<const Group>::current();
  return group != nullptr ? *group : nullptr;
}

constexpr std::array<int64_t, 2> kAcrossChannel{0, 2};

bool given(const Maybe& tensor) { return tensor && tensor->defined(); }

/// The input as [samples, channels, positions], in at least float32.
at::Tensor by_channel(const at::Tensor& input) {
  const int64_t positions = c10::multiply_integers(input.sizes().slice(2));
  return input.reshape({input.size(0), input.size(1), positions})
      .to(at::promote_types(input.scalar_type(), at::kFloat));
}

/// Adds up rows over all ranks, in float64.
std::vector<at::Tensor> summed(const Group& group, at::TensorList rows, std::string_view purpose) {
  const at::Tensor sums = at::stack(rows).to(at::kDouble);
  Communicator(group, sums.device()).all_reduce(sums, Communicator::Op::SUM, purpose);
  return sums.unbind();
}

/// (x - mean) / deviation, with the statistics of all ranks.
struct Normalize : torch::autograd::Function<Normalize> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Maybe& running_mean, const Maybe& running_var, double momentum,
                            double eps) {
    const at::Tensor x = by_channel(input);
    const auto count = static_cast<double>(x.size(0) * x.size(2));
    at::Tensor variance = at::zeros({x.size(1)}, x.options().dtype(at::kDouble));
    at::Tensor mean = variance;
    if (count > 0) {
      const auto local = at::var_mean(x, kAcrossChannel, /*unbiased=*/false);
      variance = std::get<0>(local).to(at::kDouble);
      mean = std::get<1>(local).to(at::kDouble);
    }
    const auto sums = summed(
        current_group(),
        {at::full_like(mean, count), mean * count, (variance + mean * mean) * count}, "batch norm");
    const at::Tensor& total = sums[0];
    mean = sums[1] / total;
    variance = (sums[2] / total - mean * mean).clamp_min(0);
    if (given(running_mean)) running_mean->detach().mul_(1 - momentum).add_(mean, momentum);
    if (given(running_var)) {
      const at::Tensor unbiased = variance * total / (total - 1).clamp_min(1);
      running_var->detach().mul_(1 - momentum).add_(unbiased, momentum);
    }

    const at::Tensor shift = mean.to(x.scalar_type()).unsqueeze(1);
    const at::Tensor scale = (variance + eps).rsqrt().to(x.scalar_type()).unsqueeze(1);
    context->save_for_backward({input, shift, scale, total});
    context->saved_data["group"] = c10::IValue::make_capsule(current_group());
    return ((x - shift) * scale).reshape(input.sizes()).detach();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& scale = saved[2];
    const at::Tensor normalized = (by_channel(input) - saved[1]) * scale;
    const at::Tensor gradient = by_channel(gradients[0]);
    const auto sums =
        summed(c10::static_intrusive_pointer_cast<c10d::ProcessGroup>(
                   context->saved_data["group"].toCapsule()),
               {gradient.sum(kAcrossChannel), (gradient * normalized).sum(kAcrossChannel)},
               "batch norm gradients");
    const auto mean_of = [&](const at::Tensor& sum) {
      return (sum / saved[3]).to(scale.scalar_type()).unsqueeze(1);
    };
    const at::Tensor result = (gradient - mean_of(sums[0]) - normalized * mean_of(sums[1])) * scale;
    return {result.reshape(input.sizes()).to(input.scalar_type()), {}, {}, {}, {}};
  }
};

at::Tensor batch_norm(const at::Tensor& input, const Maybe& weight, const Maybe& bias,
                      const Maybe& running_mean, const Maybe& running_var, bool training,
                      double momentum, double eps, bool cudnn) {
  if (current_group() && !training) {
    const auto own =
        internal::ScopedLoneSample::begin_training_pass(running_mean.value_or(at::Tensor()));
    training = own.has_value();
    momentum = own.value_or(momentum);
  }
  if (!current_group() || !training) {
    return at::native::batch_norm(input, weight, bias, running_mean, running_var, training,
                                  momentum, eps, cudnn);
  }
  const auto defined = [](const Maybe& tensor) { return given(tensor) ? tensor : std::nullopt; };
  at::Tensor output =
      Normalize::apply(input, defined(running_mean), defined(running_var), momentum, eps);
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  if (given(weight)) output = output * weight->view(shape);
  if (given(bias)) output = output + bias->view(shape);
  return output.to(input.scalar_type());
}

// Instance norm is built on batch norm, and must stay local.
at::Tensor instance_norm(const at::Tensor& input, const Maybe& weight, const Maybe& bias,
                         const Maybe& running_mean, const Maybe& running_var, bool own_statistics,
                         double momentum, double eps, bool cudnn) {
  const ScopedSyncBatchNorm local{Communicator()};
  return at::native::instance_norm(input, weight, bias, running_mean, running_var, own_statistics,
                                   momentum, eps, cudnn);
}

// LibTorch modules have no hooks, so the operator itself is replaced: on first use, and in effect
// only on threads that ask for it.
void intercept() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* kernels =
        new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
      kernels->impl("batch_norm", torch::dispatch(key, &batch_norm));
      kernels->impl("instance_norm", torch::dispatch(key, &instance_norm));
    }
    return kernels;
  }();
}

}  // namespace

ScopedSyncBatchNorm::ScopedSyncBatchNorm(const Communicator& ranks)
    : group_(ranks.world_size() > 1 ? ranks.process_group() : nullptr), scope_(group_) {
  if (group_) intercept();
}

}  // namespace lockstep
