#include "lockstep/framework/trainer/internal/optimizer_checks.h"

#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"

namespace lockstep::internal {
namespace {

std::map<const void*, std::string> names_in(const Module& module) {
  std::map<const void*, std::string> names;
  for (const auto& each : module.named_parameters()) {
    names.emplace(each->unsafeGetTensorImpl(), each.key());
  }
  return names;
}

}  // namespace

std::vector<Repeats> drop_repeated_parameters(const Module& module, const Optimizers& optimizers) {
  std::vector<Repeats> all;
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    Repeats& repeats = all.emplace_back();
    std::map<const void*, size_t> group_of;
    auto& groups = optimizer->param_groups();
    for (size_t i = 0; i < groups.size(); ++i) {
      for (const at::Tensor& parameter : std::exchange(groups[i].params(), {})) {
        const auto [first, added] = group_of.emplace(parameter.unsafeGetTensorImpl(), i);
        repeats.push_back(!added);
        if (added) groups[i].params().push_back(parameter);
        if (first->second == i || !parameter.requires_grad()) continue;
        const auto names = names_in(module);
        throw MisconfigurationError(fmt::format(
            "{} is in the parameter groups {} and {} of the {}, which would step it twice. If it "
            "is tied to another, list only one of their names.",
            names.contains(first->first) ? names.at(first->first) : "A tensor", first->second, i,
            class_of(*optimizer)));
      }
    }
  }
  return all;
}

void check_trained_tensors(const Module& module, const Optimizers& optimizers, const Setup& setup) {
  const auto names = names_in(module);
  // A user's own strategy may keep such a tensor alike, or mean it to differ.
  const bool copied = !setup.options().strategy.object &&
                      (setup.plan().placement.world_size > 1 || setup.plan().own_gpus.size() > 1 ||
                       setup.plan().strategy.zero_stage > 0);
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    if (setup.plan().placement.world_size > 1 &&
        std::dynamic_pointer_cast<ZeroRedundancyOptimizer>(optimizer)) {
      SharedMemory(module).refuse("the ZeroRedundancyOptimizer");
    }
    const std::vector<at::Tensor> parameters = parameters_of(*optimizer);
    const auto stray = std::ranges::find_if(parameters, [&](const at::Tensor& each) {
      return each.requires_grad() && !names.contains(each.unsafeGetTensorImpl());
    });
    if (stray == parameters.end()) continue;
    const std::string message = fmt::format(
        "Tensor {} of the {}, of shape {}, is not a parameter of the module, so {}. Register it "
        "with register_parameter, or its layer with register_module.",
        stray - parameters.begin(), class_of(*optimizer), stray->sizes().vec(),
        copied ? "each device would train its own" : "no checkpoint holds it");
    if (copied) throw MisconfigurationError(message);
    current_host().warn({"unregistered_parameter", message});
  }
}

}  // namespace lockstep::internal
