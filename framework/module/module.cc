#include "lockstep/framework/module/module.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/module/internal/job_internals.h"

namespace lockstep {
namespace {

[[noreturn]] void missing(const Module& module, std::string_view method) {
  throw MisconfigurationError(fmt::format("{} does not override {}.", module.name(), method));
}

template <typename T>
const T& element(const std::vector<T>& items, size_t index, std::string_view noun) {
  if (index < items.size()) return items[index];
  throw MisconfigurationError(fmt::format("There is no {} {}: configure_optimizers returned {}.",
                                          noun, index, items.size()));
}

void require_manual(const Module& module, std::string_view method) {
  if (!module.automatic_optimization) return;
  throw MisconfigurationError(fmt::format("{} needs automatic_optimization = false.", method));
}

}  // namespace

at::Tensor Module::training_step(const Batch& /*batch*/, int64_t /*index*/) {
  missing(*this, "training_step");
}

void Module::validation_step(const Batch& /*batch*/, int64_t /*index*/) {
  missing(*this, "validation_step");
}

void Module::test_step(const Batch& /*batch*/, int64_t /*index*/) { missing(*this, "test_step"); }

Batch Module::predict_step(const Batch& /*batch*/, int64_t /*index*/) {
  missing(*this, "predict_step");
}

Optimizers Module::configure_optimizers() { missing(*this, "configure_optimizers"); }

std::shared_ptr<Module> Module::replicate() const {
  missing(*this, "replicate, which dp and ddp2 need to make a copy for each GPU");
}

Batch Module::transfer_batch_to_device(const Batch& batch, at::Device device) {
  return batch.map([device](const at::Tensor& tensor) {
    return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/device.is_cuda());
  });
}

void Module::count_tokens(const at::Tensor& tokens) {
  const int64_t elements = tokens.defined() ? tokens.numel() : 0;
  internal::require(elements == 1, "The size of count_tokens' tensor", elements, "1");
  tokens_ = tokens.detach();
}

void Module::count_tokens(int64_t tokens) {
  internal::require(tokens >= 0, "The number of tokens", tokens, "at least 0");
  tokens_ = at::scalar_tensor(tokens, at::kLong);
}

torch::optim::Optimizer& Module::optimizer(size_t index) const {
  return *element(job().optimizers().optimizers(), index, "optimizer");
}

Scheduler& Module::lr_scheduler(size_t index) const {
  return *element(job().optimizers().schedulers(), index, "scheduler").scheduler;
}

void Module::zero_grad(bool set_to_none) {
  torch::nn::Module::zero_grad(set_to_none);
  if (automatic_optimization || job_ == nullptr || job_->stage() != Stage::kFit) return;
  for (const OptimizerPtr& optimizer : job_->optimizers().optimizers())
    optimizer->zero_grad(set_to_none);
}

void Module::manual_backward(const at::Tensor& loss, bool retain_graph, CallSite site) const {
  require_manual(*this, "manual_backward");
  internal::internals_of(job()).manual_backward(loss, retain_graph, site);
}

void Module::manual_step(torch::optim::Optimizer& optimizer) const {
  require_manual(*this, "manual_step");
  internal::internals_of(job()).manual_step(optimizer);
}

}  // namespace lockstep
