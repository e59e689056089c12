#include "lockstep/framework/precision/precision.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/internal/shared_memory.h"

namespace lockstep {

// Not Module::to(dtype), which would convert integer buffers too.
void DoublePrecision::convert_module(torch::nn::Module& module) const {
  const internal::SharedMemory shared(module);
  for (const auto& [name, tensor] : internal::named_tensors(module)) {
    if (tensor.is_floating_point()) tensor.set_data(tensor.detach().to(at::kDouble));
  }
  shared.restore();
}

Batch DoublePrecision::convert_batch(const Batch& batch) const {
  return batch.map([](const at::Tensor& tensor) {
    return tensor.is_floating_point() ? tensor.to(at::kDouble) : tensor;
  });
}

Float16MixedPrecision::Float16MixedPrecision(LossScaling options)
    : options_(options), scale_(options.init_scale) {
  internal::require(options.init_scale > 0, "init_scale", options.init_scale, "above 0");
}

at::Tensor Float16MixedPrecision::scale_loss(const at::Tensor& loss) const {
  return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * scale_;
}

bool Float16MixedPrecision::unscale_gradients(const std::vector<at::Tensor>& parameters,
                                              const Communicator& ranks) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad().detach());
  }
  const auto options = at::TensorOptions(ranks.device()).dtype(at::kFloat);
  at::Tensor overflow = at::zeros({1}, options);
  if (!gradients.empty()) {
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflow,
                                                   at::full({1}, 1 / scale_, options));
  }
  ranks.all_reduce(overflow, Communicator::Op::MAX, "loss scale");
  const bool finite = overflow.item<float>() == 0;
  overflowed_ |= !finite;
  return finite;
}

void Float16MixedPrecision::update_scale() {
  if (std::exchange(overflowed_, false)) {
    scale_ *= options_.backoff_factor;
    steps_without_overflow_ = 0;
  } else if (++steps_without_overflow_ == options_.growth_interval) {
    scale_ *= options_.growth_factor;
    steps_without_overflow_ = 0;
  }
}

State Float16MixedPrecision::state_dict() const {
  State state;
  state.set("scale", scale_);
  state.set("_growth_tracker", steps_without_overflow_);
  return state;
}

void Float16MixedPrecision::load_state_dict(const State& state) {
  if (!state.contains("scale")) return;  // The earlier run had another precision.
  scale_ = state.get<double>("scale");
  steps_without_overflow_ = state.get<int64_t>("_growth_tracker");
}

std::shared_ptr<Precision> make_precision(PrecisionKind kind) {
  switch (kind) {
    case PrecisionKind::kFloat64:
      return std::make_shared<DoublePrecision>();
    case PrecisionKind::kBFloat16Mixed:
      return std::make_shared<BFloat16MixedPrecision>();
    case PrecisionKind::kFloat16Mixed:
      return std::make_shared<Float16MixedPrecision>();
    default:
      return std::make_shared<Precision>();
  }
}

ScopedAutocast::ScopedAutocast(at::DeviceType device, std::optional<at::ScalarType> dtype)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      previous_dtype_(at::autocast::get_autocast_dtype(device)),
      cache_was_enabled_(at::autocast::is_autocast_cache_enabled()) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  at::autocast::set_autocast_dtype(device, dtype.value_or(previous_dtype_));
  // Cached casts of the weights would go stale when a manual step changes them within the scope.
  at::autocast::set_autocast_cache_enabled(false);
}

ScopedAutocast::~ScopedAutocast() {
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_dtype_);
  at::autocast::set_autocast_cache_enabled(cache_was_enabled_);
}

}  // namespace lockstep
