#include "lockstep/framework/trainer/internal/gradient_watch.h"

#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace lockstep::internal {

GradientWatch::GradientWatch(const Call& job)
    : strategy_(job.plan().strategy.name),
      elsewhere_(job.strategy().parameters_with_gradients_elsewhere()),
      slices_are_whole_(job.world_size() == 1) {
  std::erase_if(elsewhere_, [](const at::Tensor& each) { return !each.requires_grad(); });
  if (elsewhere_.empty()) return;
  zero_ = at::zeros({}, elsewhere_.front().detach().options());
  // A backward pass of the user's own must find the gradients as they really are.
  for (const at::Tensor& parameter : elsewhere_) {
    hooks_.push_back(parameter.register_hook([this, gradient = &parameter](const at::Tensor&) {
      if (gradient->grad().is_same(zero_)) gradient->mutable_grad().reset();
    }));
  }
  std::set<const void*> own;
  for (const at::Tensor& each : job.module().parameters()) own.insert(each.unsafeGetTensorImpl());
  for (const OptimizerPtr& optimizer : job.optimizers().optimizers()) {
    for (const at::Tensor& each : parameters_of(*optimizer)) {
      if (!own.contains(each.unsafeGetTensorImpl())) slices_.push_back(each);
    }
  }
}

GradientWatch::~GradientWatch() {
  withdraw_zeros();
  for (size_t i = 0; i < hooks_.size(); ++i) elsewhere_[i].remove_hook(hooks_[i]);
}

void GradientWatch::withdraw_zeros() {
  for (const at::Tensor& parameter : elsewhere_) {
    if (parameter.grad().is_same(zero_)) parameter.mutable_grad().reset();
  }
}

void GradientWatch::begin() {
  if (elsewhere_.empty() || watch_) return;
  for (const at::Tensor& parameter : elsewhere_) {
    if (!parameter.grad().defined()) parameter.mutable_grad() = zero_;
  }
  // Changing each element by itself is right for a slice, and for a layer that another stage holds.
  watch_.emplace(
      [this](const std::string& name, OperatorWatch::Use use) {
        used_nothing_ |= name == "zero" && !slices_.empty();
        used_a_part_ |= use == OperatorWatch::Use::kRead;
      },
      [this] { used_a_part_ = false; });
  watch_->add("zero", zero_);
  for (const at::Tensor& slice : slices_) {
    if (slice.grad().defined() && !slices_are_whole_) watch_->add("slice", slice.grad());
  }
}

bool GradientWatch::end() {
  if (!watch_) return false;
  watch_.reset();
  withdraw_zeros();
  if ((used_a_part_ || used_nothing_) && !std::exchange(warned_, true)) {
    current_host().warn(
        {"partial_gradients",
         fmt::format("A hook or step uses gradients of which strategy={} leaves this rank {}, so a "
                     "norm that it computes, or clips by, is wrong. Set gradient_clip_val, or read "
                     "job().gradient_norm().",
                     strategy_, used_nothing_ ? "none on the module" : "only a part")});
  }
  return true;
}

}  // namespace lockstep::internal
