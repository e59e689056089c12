#include "lockstep/framework/strategies/internal/sharded_optimizers.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/shards.h"

namespace lockstep::internal {
namespace {

void set_parameters(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters) {
  auto next = parameters.begin();
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& parameter : group.params()) {
      if (next != parameters.end()) parameter = *next++;
    }
  }
}

auto scoped_parameters(torch::optim::Optimizer& optimizer,
                       const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> before = parameters_of(optimizer);
  set_parameters(optimizer, parameters);
  return c10::make_scope_exit(
      [&optimizer, before = std::move(before)] { set_parameters(optimizer, before); });
}

void check(const torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer) != nullptr) {
    throw MisconfigurationError(
        "This strategy shards the optimizer's state itself. Remove the ZeroRedundancyOptimizer, or "
        "use ddp.");
  }
  if (origin_of(optimizer) != OptimizerOrigin::kForeign) return;
  throw MisconfigurationError(fmt::format(
      "ZeRO cuts parameters into slices, which is right for SGD, Adam, AdamW, Adagrad and RMSprop, "
      "but may not be for {}. Use ddp with a ZeroRedundancyOptimizer, which keeps them whole.",
      class_of(optimizer)));
}

}  // namespace

ShardedOptimizers::ShardedOptimizers(const Optimizers& optimizers, const Shards& shards,
                                     Communicator ranks)
    : ranks_(std::move(ranks)) {
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) check(*optimizer);
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    const Entry& entry = entries_[optimizer.get()] = {
        optimizer, parameters_of(*optimizer), origin_of(*optimizer) == OptimizerOrigin::kDerived};
    std::vector<at::Tensor> slices;
    for (const at::Tensor& parameter : entry.parameters) {
      const auto found = shards.find(parameter.unsafeGetTensorImpl());
      slices.push_back(found != shards.end() ? found->second : slice_of(parameter, ranks_));
    }
    const State state = entry.steps_whole ? State() : optimizer_state(*optimizer);
    set_parameters(*optimizer, slices);
    if (!entry.steps_whole) {
      optimizer->state().clear();
      load_whole_state(*optimizer, state);
    } else if (ranks_.rank() == 0 && ranks_.world_size() > 1) {
      current_host().warn(
          {"optimizer_not_sharded",
           fmt::format(
               "{} has a step or a state of its own, which may need whole tensors. So every "
               "rank keeps all of its state, and gathers all parameters and gradients for "
               "each step. To divide the state, use ddp with a ZeroRedundancyOptimizer.",
               class_of(*optimizer))});
    }
  }
}

Optimizers ShardedOptimizers::unsharded() const {
  Optimizers found;
  for (const auto& [key, entry] : entries_) {
    if (entry.steps_whole) found.add(entry.optimizer);
  }
  return found;
}

void ShardedOptimizers::step(torch::optim::Optimizer& optimizer) const {
  const auto entry = entries_.find(&optimizer);
  if (entry == entries_.end()) return void(optimizer.step());
  const std::vector<at::Tensor> slices = parameters_of(optimizer);
  if (slices.size() != entry->second.parameters.size()) {
    throw MisconfigurationError(
        fmt::format("The {} has parameters that it did not have in configure_optimizers, and ZeRO "
                    "has no slices "
                    "of them for it. Give it all from the start, and freeze those that must wait.",
                    class_of(optimizer)));
  }
  if (!entry->second.steps_whole) return void(optimizer.step());

  const std::vector<at::Tensor>& parameters = entry->second.parameters;
  std::vector<at::Tensor> placeholders(parameters.size());
  std::vector<at::Tensor> gradients(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto whole = [&](const at::Tensor& slice) {
      if (!slice.defined()) return slice;
      return join_slices(slice, parameters[i].sizes(), ranks_, "whole tensors for the optimizer");
    };
    if (is_placeholder(parameters[i])) {
      placeholders[i] = parameters[i].variable_data();
      parameters[i].set_data(whole(slices[i]));
    }
    gradients[i] = std::exchange(parameters[i].mutable_grad(), whole(slices[i].grad()));
  }
  const auto whole = scoped_parameters(optimizer, parameters);
  optimizer.step();
  for (size_t i = 0; i < parameters.size(); ++i) {
    slices[i].detach().copy_(slice_of(parameters[i].detach(), ranks_));
    parameters[i].mutable_grad() = gradients[i];
    if (placeholders[i].defined()) parameters[i].set_data(placeholders[i]);
  }
}

void ShardedOptimizers::release() {
  if (std::exchange(released_, true)) return;
  for (auto& [key, entry] : entries_) {
    if (!entry.steps_whole) {
      entry.parked = map_optimizer_state(
          optimizer_state(*entry.optimizer),
          [](int64_t /*index*/, const at::Tensor& slice) { return slice.cpu(); });
      entry.optimizer->state().clear();
    }
    set_parameters(*entry.optimizer, entry.parameters);
  }
}

State ShardedOptimizers::whole_state(const torch::optim::Optimizer& optimizer) const {
  const Entry& entry = entries_.at(&optimizer);
  if (entry.steps_whole) {
    const auto whole = scoped_parameters(*entry.optimizer, entry.parameters);
    return optimizer_state(optimizer);
  }
  return map_optimizer_state(entry.parked ? *entry.parked : optimizer_state(optimizer),
                             [&](int64_t index, const at::Tensor& slice) {
                               return join_on_rank_zero(slice, entry.parameters[index].sizes(),
                                                        ranks_, "optimizer state");
                             });
}

void ShardedOptimizers::load_whole_state(torch::optim::Optimizer& optimizer,
                                         const State& state) const {
  if (const Entry& entry = entries_.at(&optimizer); entry.steps_whole) {
    const auto whole = scoped_parameters(optimizer, entry.parameters);
    return load_optimizer_state(optimizer, state);
  }
  load_optimizer_state(optimizer,
                       map_optimizer_state(state, [&](int64_t /*index*/, const at::Tensor& whole) {
                         return slice_of(whole, ranks_);
                       }));
}

}  // namespace lockstep::internal
