#include "lockstep/framework/optim/zero_redundancy_optimizer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/optimizers.h"

namespace lockstep {
namespace {

constexpr size_t kBucketBytes = 25 << 20;

// As in PyTorch: within each group, the largest parameter goes to the rank that has the least.
std::map<const void*, int> choose_owners(const torch::optim::Optimizer& optimizer, int world_size) {
  std::map<const void*, int> owners;
  std::vector<int64_t> loads(world_size);
  for (const auto& group : optimizer.param_groups()) {
    std::vector<at::Tensor> parameters = group.params();
    std::ranges::stable_sort(parameters, std::greater(), &at::Tensor::numel);
    for (const at::Tensor& parameter : parameters) {
      const auto lightest = std::ranges::min_element(loads);
      if (owners.emplace(parameter.unsafeGetTensorImpl(), lightest - loads.begin()).second) {
        *lightest += parameter.numel();
      }
    }
  }
  return owners;
}

}  // namespace

ZeroRedundancyOptimizer::ZeroRedundancyOptimizer(OptimizerPtr optimizer, Communicator ranks)
    : Optimizer(optimizer->param_groups(), optimizer->defaults().clone()),
      optimizer_(std::move(optimizer)),
      ranks_(std::move(ranks)),
      owners_(choose_owners(*this, ranks_.world_size())) {
  for (const at::Tensor& parameter : parameters_of(*this)) {
    if (owner_of(parameter) != ranks_.rank()) {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
    }
  }
}

int ZeroRedundancyOptimizer::owner_of(const at::Tensor& parameter) const {
  const auto found = owners_.find(parameter.unsafeGetTensorImpl());
  if (found != owners_.end()) return found->second;
  throw Error("Parameters cannot be added to a ZeroRedundancyOptimizer. Wrap the whole optimizer.");
}

bool ZeroRedundancyOptimizer::owns(int64_t parameter) const {
  return owner_of(parameters_of(*this).at(parameter)) == ranks_.rank();
}

torch::optim::Optimizer& ZeroRedundancyOptimizer::local() const {
  for (const at::Tensor& parameter : parameters_of(*this)) owner_of(parameter);
  for (size_t i = 0; i < param_groups_.size(); ++i) {
    auto& group = optimizer_->param_groups().at(i);
    group.params() = param_groups_[i].params();
    group.set_options(param_groups_[i].options().clone());
  }
  return *optimizer_;
}

at::Tensor ZeroRedundancyOptimizer::step(LossClosure closure) {
  at::Tensor loss = closure ? closure() : at::Tensor();
  torch::optim::Optimizer& own = local();
  const std::vector<at::Tensor> parameters = parameters_of(*this);
  std::map<int, std::vector<at::Tensor>> by_owner;
  {
    // Optimizers pass over a parameter without a gradient, and make no state for it.
    std::vector<at::Tensor> gradients;
    gradients.reserve(parameters.size());
    for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
    for (const at::Tensor& parameter : parameters) {
      if (owner_of(parameter) != ranks_.rank()) parameter.mutable_grad().reset();
      if (parameter.requires_grad()) by_owner[owner_of(parameter)].push_back(parameter);
    }
    const auto restore = c10::make_scope_exit([&] {
      for (size_t i = 0; i < parameters.size(); ++i) parameters[i].mutable_grad() = gradients[i];
    });
    own.step();
  }
  if (ranks_.world_size() == 1) return loss;
  const ScopedLabel label("stepped parameters");
  const at::NoGradGuard no_grad;
  for (const auto& [owner, stepped] : by_owner) {
    c10d::broadcast_coalesced(ranks_.process_group(), stepped, kBucketBytes, owner);
  }
  return loss;
}

State ZeroRedundancyOptimizer::state_dict(CallSite site) const {
  return internal::gather_optimizer_state(local(), ranks_, site);
}

void ZeroRedundancyOptimizer::load_state_dict(const State& state) {
  internal::check_optimizer_state(*this, state);
  const auto holds = [&](const at::Tensor& each) { return owner_of(each) == ranks_.rank(); };
  internal::load_optimizer_state(local(), state, {ranks_.rank(), holds});
  for (size_t i = 0; i < param_groups_.size(); ++i) {
    param_groups_[i].options().set_lr(optimizer_->param_groups()[i].options().get_lr());
  }
}

void ZeroRedundancyOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const {
  throw Error("Each rank has a part of this optimizer's state. Call state_dict() on every rank.");
}

void ZeroRedundancyOptimizer::load(torch::serialize::InputArchive& /*archive*/) {
  throw Error("Each rank has a part of this optimizer's state. Use load_state_dict().");
}

}  // namespace lockstep
