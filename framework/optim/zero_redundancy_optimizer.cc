#include "lockstep/framework/optim/zero_redundancy_optimizer.h"

#include <numeric>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/optimizers.h"

namespace lockstep {
namespace {

constexpr size_t kBucketBytes = 25 << 20;

// As in PyTorch: within each group, the largest parameter goes to the rank that has the least.
std::vector<int> choose_owners(const torch::optim::Optimizer& optimizer, int world_size) {
  std::vector<int> owners;
  std::vector<int64_t> loads(world_size);
  for (const auto& group : optimizer.param_groups()) {
    const size_t first = owners.size();
    std::vector<size_t> order(group.params().size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t i) { return group.params()[i].numel(); });
    owners.resize(first + order.size());
    for (const size_t i : order) {
      const auto lightest = std::ranges::min_element(loads);
      *lightest += group.params()[i].numel();
      owners[first + i] = static_cast<int>(lightest - loads.begin());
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
  const std::vector<at::Tensor> parameters = parameters_of(*this);
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    if (!owns(i)) optimizer_->state().erase(parameters[i].unsafeGetTensorImpl());
  }
}

torch::optim::Optimizer& ZeroRedundancyOptimizer::local() const {
  if (parameters_of(*this).size() != owners_.size()) {
    throw Error(
        "Parameters cannot be added to a ZeroRedundancyOptimizer. Wrap the whole optimizer.");
  }
  for (size_t i = 0; i < param_groups_.size(); ++i) {
    optimizer_->param_groups()[i].set_options(param_groups_[i].options().clone());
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
    for (int64_t i = 0; i < std::ssize(parameters); ++i) {
      gradients.push_back(parameters[i].grad());
      if (!owns(i)) parameters[i].mutable_grad().reset();
      if (parameters[i].requires_grad()) by_owner[owners_[i]].push_back(parameters[i]);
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
  internal::load_optimizer_state(*this, state);
}

void ZeroRedundancyOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const {
  throw Error("Each rank has a part of this optimizer's state. Call state_dict() on every rank.");
}

void ZeroRedundancyOptimizer::load(torch::serialize::InputArchive& /*archive*/) {
  throw Error("Each rank has a part of this optimizer's state. Use load_state_dict().");
}

}  // namespace lockstep
