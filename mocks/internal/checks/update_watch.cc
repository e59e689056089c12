#include "lockstep/mocks/internal/checks/update_watch.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "lockstep/framework/optim/optimizers.h"

namespace lockstep::test::internal {
namespace {

std::vector<at::Tensor> optimized_in(const UpdateWatch::Step& step) {
  std::vector<at::Tensor> tensors;
  for (const torch::optim::Optimizer* each : step.optimizers)
    std::ranges::copy(parameters_of(*each), std::back_inserter(tensors));
  return tensors;
}

bool has_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.grad().defined(); }

/// Whether the loss or the gradients say why nothing changed: the model is at its optimum, or loss
/// scaling has skipped the step.
bool is_explained(const std::vector<at::Tensor>& trained, const at::Tensor& loss) {
  if (is_readable(loss) && (is_zero(on_host(loss)) || !is_finite(on_host(loss)))) return true;
  bool all_zero = true;
  for (const at::Tensor& tensor : trained) {
    if (!has_values(tensor.grad())) continue;
    const at::Tensor gradient = on_host(tensor.grad());
    if (!is_finite(gradient)) return true;
    all_zero = all_zero && is_zero(gradient);
  }
  return all_zero && std::ranges::any_of(trained, has_gradient);
}

}  // namespace

void UpdateWatch::add(const Parameters& parameters, std::span<const uint64_t> digests,
                      const Step& step) {
  uint64_t values = 0;
  for (const uint64_t digest : digests) values = mix(values, digest);
  if (!has_changed_ && std::ranges::count(digests, 0) > 0) {
    for (const at::Tensor& slice : optimized_in(step)) {
      if (has_values(slice)) values = digest_of(bytes_of(on_host(slice)), values);
    }
  }
  if (const auto before = std::exchange(values_, values); before != values) {
    has_changed_ |= before.has_value();
    had_gradients_ =
        std::ranges::any_of(parameters, [](const auto& each) { return has_gradient(*each); });
    idle_steps_ = 0;
    return;
  }

  if (!step.meant_to_change) return;
  std::vector<at::Tensor> trained = optimized_in(step);
  for (const auto& parameter : parameters) trained.push_back(*parameter);
  std::erase_if(trained, [](const at::Tensor& each) {
    return !has_values(each) || !each.requires_grad() || each.numel() == 0;
  });
  const bool has_gradients = std::ranges::any_of(trained, has_gradient);
  // A model that has learnt may come to rest, as its rate or its gradients shrink. But it does not
  // lose its gradients.
  if (has_changed_ && (has_gradients || !had_gradients_)) return;
  if (trained.empty() || is_explained(trained, step.loss)) return;
  if (!has_changed_) had_gradients_ = has_gradients;
  ++idle_steps_;
}

std::optional<Warning> UpdateWatch::take_warning() {
  const UpdateWatch series = std::exchange(*this, {});
  // The first step has none before it to be compared with.
  const int64_t steps = series.idle_steps_ + (series.has_changed_ ? 0 : 1);
  constexpr int64_t kFewestSteps = 3;
  if (steps < kFewestSteps) return std::nullopt;
  const char* cause =
      series.had_gradients_ && !series.has_changed_
          ? "There are gradients, so look for a learning rate of 0, an optimizer that holds other "
            "tensors or is never stepped, and steps too small for the parameters' dtype."
          : "No parameter has a gradient. Look for a backward pass that reaches a clone of the "
            "model, a detached loss, or a zero_grad just before the step.";
  return Warning{"parameters_unchanged",
                 fmt::format("{}{} optimizer steps changed no parameter. {}",
                             series.has_changed_ ? "The last " : "", series.idle_steps_, cause)};
}

}  // namespace lockstep::test::internal
