#include "lockstep/framework/trainer/internal/gradient_watch.h"

#include <set>

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace lockstep::internal {

GradientWatch::GradientWatch(const Call& job)
    : strategy_(job.plan().strategy.name), slices_are_whole_(job.world_size() == 1) {
  for (const at::Tensor& parameter : job.strategy().parameters_with_gradients_elsewhere()) {
    if (parameter.requires_grad()) absent_.push_back({parameter});
  }
  if (absent_.empty()) return;
  zero_ = at::zeros({}, absent_.front().parameter.detach().options());
  // A backward pass of the user's own must find the gradients as they really are.
  for (Absent& each : absent_) {
    each.hook = each.parameter.register_hook([&each](const at::Tensor&) { withdraw(each); });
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
  for (Absent& each : absent_) {
    withdraw(each);
    each.parameter.remove_hook(each.hook);
  }
}

void GradientWatch::withdraw(Absent& absent) {
  if (std::exchange(absent.zeros, {}).defined()) absent.parameter.mutable_grad().reset();
}

void GradientWatch::begin() {
  if (absent_.empty() || watch_) return;
  for (Absent& each : absent_) {
    if (each.parameter.grad().defined()) continue;
    each.parameter.mutable_grad() = each.zeros = zero_.expand(each.parameter.sizes());
  }
  scratch_ = zero_.new_empty({0});
  watch_.emplace([this](const std::string& name, const at::Tensor& tensor,
                        OperatorWatch::Use use) { on_use(name == "absent", tensor, use); },
                 [this] { read_a_part_ = read_its_elements_ = false; });
  watch_->add("absent", zero_);
  watch_->add("absent", scratch_);
  for (const at::Tensor& slice : slices_) {
    slice_gradients_.push_back(slice.grad());
    if (slice.grad().defined() && !slices_are_whole_) watch_->add("slice", slice.grad());
  }
}

// Changing each element by itself is right for a slice, and for a layer that another stage holds.
// Under ZeRO, what is done to the module's gradients reaches no rank.
void GradientWatch::on_use(bool absent, const at::Tensor& tensor, OperatorWatch::Use use) {
  using Use = OperatorWatch::Use;
  misused_ |= (absent && !slices_.empty()) || (use == Use::kChangeInPlace && read_a_part_);
  read_a_part_ |= use == Use::kRead;
  read_its_elements_ |= use == Use::kReadEachElement;
  if (use != Use::kChangeInPlace || !tensor.is_alias_of(zero_)) return;
  if (scratch_.numel() < tensor.numel()) scratch_.resize_({tensor.numel()});
  tensor.set_data(scratch_.narrow(0, 0, tensor.numel()).zero_().view(tensor.sizes()));
}

bool GradientWatch::any_gradient_was_replaced() const {
  const auto is_its = [](const at::Tensor& slice, const at::Tensor& gradient) {
    return slice.grad().is_same(gradient);
  };
  return !std::ranges::equal(slices_, slice_gradients_, is_its) ||
         std::ranges::any_of(absent_, [&](const Absent& each) {
           return each.zeros.defined() && !is_its(each.parameter, each.zeros);
         });
}

bool GradientWatch::end() {
  if (!watch_) return false;
  watch_.reset();
  // What is computed from each element, and does not become the gradient, goes into some total.
  misused_ |= std::exchange(read_a_part_, false);
  misused_ |= std::exchange(read_its_elements_, false) && !any_gradient_was_replaced();
  for (Absent& each : absent_) withdraw(each);
  slice_gradients_.clear();
  scratch_.reset();
  if (misused_ && !std::exchange(warned_, true)) {
    current_host().warn(
        {"partial_gradients",
         fmt::format(
             "A hook or step uses gradients that strategy={} has divided among the ranks, so "
             "a norm that it computes, or clips by, is wrong. Set gradient_clip_val, or read "
             "job().gradient_norm().",
             strategy_)});
  }
  return true;
}

}  // namespace lockstep::internal
