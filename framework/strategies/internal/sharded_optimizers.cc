#include "lockstep/framework/strategies/internal/sharded_optimizers.h"

#include <fmt/format.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/strategies/internal/shards.h"

namespace lockstep::internal {
namespace {

void set_parameters(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters) {
  optimizer.state().clear();
  auto next = parameters.begin();
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& parameter : group.params()) parameter = *next++;
  }
}

void check(const torch::optim::Optimizer& optimizer, const ShardedOptimizers::Shards& shards) {
  if (dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer) != nullptr) {
    throw MisconfigurationError(
        "This strategy shards the optimizer's state itself. Remove the ZeroRedundancyOptimizer, or "
        "use ddp.");
  }
  if (const State state = optimizer_state(optimizer); state.contains("archives")) {
    throw MisconfigurationError(fmt::format(
        "ZeRO cuts parameters into slices, which is right for SGD, Adam, AdamW, Adagrad and "
        "RMSprop, "
        "but may not be for {}. Use ddp with a ZeroRedundancyOptimizer, which keeps them whole.",
        state.get<std::string>("type")));
  }
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    if (!parameter.requires_grad() || shards.contains(parameter.unsafeGetTensorImpl())) continue;
    throw MisconfigurationError(
        "An optimizer trains a tensor that is not a parameter of the module, which ZeRO cannot "
        "shard. Register it with register_parameter.");
  }
}

}  // namespace

ShardedOptimizers::ShardedOptimizers(const Optimizers& optimizers, const Shards& shards,
                                     Communicator ranks)
    : ranks_(std::move(ranks)) {
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) check(*optimizer, shards);
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    const Entry& entry = entries_[optimizer.get()] = {optimizer, parameters_of(*optimizer)};
    std::vector<at::Tensor> slices;
    for (const at::Tensor& parameter : entry.parameters) {
      const auto found = shards.find(parameter.unsafeGetTensorImpl());
      slices.push_back(found != shards.end() ? found->second : slice_of(parameter, ranks_));
    }
    const State state = optimizer_state(*optimizer);
    set_parameters(*optimizer, slices);
    load_whole_state(*optimizer, state);
  }
}

void ShardedOptimizers::release() {
  for (auto& [key, entry] : entries_) {
    if (entry.parked) continue;
    entry.parked =
        map_optimizer_state(optimizer_state(*entry.optimizer),
                            [](int64_t /*index*/, const at::Tensor& slice) { return slice.cpu(); });
    set_parameters(*entry.optimizer, entry.parameters);
  }
}

State ShardedOptimizers::whole_state(const torch::optim::Optimizer& optimizer) const {
  const Entry& entry = entries_.at(&optimizer);
  return *map_optimizer_state(entry.parked ? *entry.parked : optimizer_state(optimizer),
                              [&](int64_t index, const at::Tensor& slice) {
                                at::Tensor whole =
                                    join_slices(slice, entry.parameters[index].sizes(), ranks_,
                                                "optimizer state");
                                return ranks_.rank() == 0 ? whole : at::empty({0});
                              });
}

void ShardedOptimizers::load_whole_state(torch::optim::Optimizer& optimizer,
                                         const State& state) const {
  load_optimizer_state(optimizer,
                       *map_optimizer_state(state, [&](int64_t /*index*/, const at::Tensor& whole) {
                         return slice_of(whole, ranks_);
                       }));
}

}  // namespace lockstep::internal
