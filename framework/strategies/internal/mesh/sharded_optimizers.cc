#include "lockstep/framework/strategies/internal/mesh/sharded_optimizers.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/strategies/internal/mesh/assemble.h"
#include "lockstep/framework/strategies/internal/placeholder.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kOptimizerState = "optimizer state";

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

}  // namespace

void ShardedOptimizers::check(const Optimizers& optimizers, const WeightStore& store,
                              const Mesh& mesh, bool narrow) {
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    if (std::dynamic_pointer_cast<ZeroRedundancyOptimizer>(optimizer)) {
      misconfigured(
          "This strategy divides the optimizer's state itself. Remove the "
          "ZeroRedundancyOptimizer, or use ddp.");
    }
    const OptimizerOrigin origin = origin_of(*optimizer);
    const bool can_gather = mesh.tensor.world_size() == 1 && !narrow;
    if (!store.slices() || origin == OptimizerOrigin::kLibTorch) continue;
    if (origin == OptimizerOrigin::kDerived && can_gather) continue;
    misconfigured(
        "{} cuts parameters into slices, which is right for SGD, Adam, AdamW, Adagrad and RMSprop, "
        "but may not be for {}. Use ddp with a ZeroRedundancyOptimizer, which keeps them whole.",
        can_gather ? "ZeRO" : "This mesh", class_of(*optimizer));
  }
}

ShardedOptimizers::ShardedOptimizers(const Optimizers& optimizers, const WeightStore& store,
                                     const Mesh& mesh)
    : mesh_(mesh) {
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    const bool derived = origin_of(*optimizer) == OptimizerOrigin::kDerived;
    Entry& entry = entries_[optimizer.get()] = {optimizer,
                                                !store.slices() ? Steps::kParameters
                                                : derived       ? Steps::kGathered
                                                                : Steps::kSlices,
                                                parameters_of(*optimizer)};
    std::vector<at::Tensor> slices;
    for (const at::Tensor& parameter : entry.parameters) {
      const PlacedTensor* placed = store.find(parameter);
      Part part = placed != nullptr ? placed->part : Part::all_of(parameter.sizes());
      if (placed == nullptr) part.first = mesh.world.rank() == 0;
      slices.push_back(placed != nullptr ? placed->held : parameter);
      entry.here.push_back(placed == nullptr || placed->here);
      entry.slices.push_back(part);
      if (entry.steps == Steps::kGathered && entry.here.back()) {
        part = {part.whole, part.block, 0, parameter.numel(),
                part.first && mesh.shards.rank() == 0};
      }
      entry.parts.push_back(part);
    }
    // Some optimizers make state for all their parameters beforehand, in the shapes of the blocks.
    const bool has_state = !optimizer->state().empty() && entry.steps != Steps::kGathered;
    const State before = has_state ? optimizer_state(*optimizer) : State();
    if (entry.steps != Steps::kParameters) set_parameters(*optimizer, slices);
    if (has_state) {
      if (entry.steps == Steps::kSlices) optimizer->state().clear();
      load_held_state(
          *optimizer, map_optimizer_state(before, [&](int64_t i, const at::Tensor& block) {
            return block.reshape({-1}).slice(0, entry.parts[i].begin, entry.parts[i].end);
          }));
    }
    if (entry.steps != Steps::kGathered || mesh.world.rank() != 0) continue;
    current_host().warn(
        {"optimizer_not_sharded",
         fmt::format("{} has a step or a state of its own, which may need whole tensors. So every "
                     "rank keeps all of its state, and gathers all parameters and gradients for "
                     "each step. To divide the state, use ddp with a ZeroRedundancyOptimizer.",
                     class_of(*optimizer))});
  }
}

Optimizers ShardedOptimizers::unsharded() const {
  Optimizers found;
  for (const auto& [key, entry] : entries_) {
    if (entry.steps != Steps::kSlices) found.add(entry.optimizer);
  }
  return found;
}

void ShardedOptimizers::step(torch::optim::Optimizer& optimizer) const {
  const auto entry = entries_.find(&optimizer);
  if (entry == entries_.end() || entry->second.steps == Steps::kParameters)
    return void(optimizer.step());
  if (parameters_of(optimizer).size() != entry->second.parameters.size()) {
    misconfigured(
        "The {} has parameters that it did not have in configure_optimizers, and there are no "
        "slices of them for it. Give it all from the start, and freeze those that must wait.",
        class_of(optimizer));
  }
  entry->second.steps == Steps::kGathered ? step_gathered(entry->second) : void(optimizer.step());
}

void ShardedOptimizers::step_gathered(const Entry& entry) const {
  const std::vector<at::Tensor> slices = parameters_of(*entry.optimizer);
  const std::vector<at::Tensor>& parameters = entry.parameters;
  std::vector<at::Tensor> placeholders(parameters.size());
  std::vector<at::Tensor> gradients(parameters.size());
  const auto is_sliced = [&](size_t i) {
    return entry.here[i] && !slices[i].is_same(parameters[i]);
  };
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!is_sliced(i)) continue;
    Part part = entry.slices[i];
    part.first = true;
    const auto whole = [&](const at::Tensor& slice) {
      if (!slice.defined()) return slice;
      return assemble_everywhere(part, slice, slice.device(), mesh_.shards,
                                 "whole tensors for the optimizer");
    };
    if (is_placeholder(parameters[i])) {
      placeholders[i] = parameters[i].variable_data();
      parameters[i].set_data(whole(slices[i]));
    }
    gradients[i] = std::exchange(parameters[i].mutable_grad(), whole(slices[i].grad()));
  }
  const auto whole = scoped_parameters(*entry.optimizer, parameters);
  entry.optimizer->step();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!is_sliced(i)) continue;
    slices[i].detach().copy_(entry.slices[i].cut_from(parameters[i].detach()));
    parameters[i].mutable_grad() = gradients[i];
    if (placeholders[i].defined()) parameters[i].set_data(placeholders[i]);
  }
}

void ShardedOptimizers::release() {
  if (std::exchange(released_, true)) return;
  for (auto& [key, entry] : entries_) {
    if (entry.steps == Steps::kSlices) {
      entry.parked = map_optimizer_state(
          optimizer_state(*entry.optimizer),
          [](int64_t /*index*/, const at::Tensor& slice) { return slice.cpu(); });
      entry.optimizer->state().clear();
    }
    set_parameters(*entry.optimizer, entry.parameters);
  }
}

HeldState ShardedOptimizers::held_state(const torch::optim::Optimizer& optimizer) const {
  const Entry& entry = entries_.at(&optimizer);
  if (entry.steps == Steps::kSlices)
    return {entry.parked ? *entry.parked : optimizer_state(optimizer), entry.parts};
  const auto whole = scoped_parameters(*entry.optimizer, entry.parameters);
  return {optimizer_state(optimizer), entry.parts};
}

void ShardedOptimizers::load_held_state(torch::optim::Optimizer& optimizer,
                                        const State& state) const {
  const Entry& entry = entries_.at(&optimizer);
  const std::vector<at::Tensor> stepped =
      entry.steps == Steps::kSlices ? parameters_of(optimizer) : entry.parameters;
  const auto scope = scoped_parameters(optimizer, stepped);
  std::set<const void*> elsewhere;
  for (size_t i = 0; i < entry.here.size(); ++i) {
    if (!entry.here[i]) elsewhere.insert(stepped[i].unsafeGetTensorImpl());
  }
  const auto shaped = [&](int64_t i, const at::Tensor& values) {
    return entry.here[i] ? values.reshape(stepped[i].sizes()) : values;
  };
  load_optimizer_state(optimizer, map_optimizer_state(state, shaped),
                       {mesh_.stage(), [&](const at::Tensor& each) {
                          return !elsewhere.contains(each.unsafeGetTensorImpl());
                        }});
}

State ShardedOptimizers::whole_state(const torch::optim::Optimizer& optimizer) const {
  const Entry& entry = entries_.at(&optimizer);
  if (entry.steps != Steps::kSlices) {
    const auto whole = scoped_parameters(*entry.optimizer, entry.parameters);
    return mesh_.last_stage() > 0 ? gather_optimizer_state(optimizer, mesh_.stages, {})
                                  : optimizer_state(optimizer);
  }
  const State own = held_state(optimizer).state;
  // All ranks of a stage have the same fields. They learn those of the other stages first.
  const State outline = map_optimizer_state(own, [](int64_t /*index*/, const at::Tensor& slice) {
    return at::empty({0}, slice.scalar_type());
  });
  std::map<int64_t, State> states = states_by_parameter(own);
  if (mesh_.last_stage() > 0) {
    for (const c10::IValue& theirs :
         mesh_.stage_hosts.all_gather_values(outline.value(), kOptimizerState, {})) {
      states.merge(states_by_parameter(State(theirs)));
    }
  }
  return map_optimizer_state(with_states(own, states), [&](int64_t i, const at::Tensor& slice) {
    return assemble_on_rank_zero(entry.parts[i], slice, mesh_.world, kOptimizerState);
  });
}

void ShardedOptimizers::load_whole_state(torch::optim::Optimizer& optimizer,
                                         const State& state) const {
  const Entry& entry = entries_.at(&optimizer);
  load_held_state(optimizer, map_optimizer_state(state, [&](int64_t i, const at::Tensor& whole) {
                    return entry.parts[i].cut_from(whole);
                  }));
}

}  // namespace lockstep::internal
