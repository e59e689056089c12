#include "lockstep/framework/strategies/strategy.h"

#include "lockstep/framework/accelerators/accelerator.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/optim/clipping.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/strategies/internal/placeholder.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep {

std::string Strategy::backend(const Plan& plan) const {
  if (!plan.strategy.needs().process_group) return {};
  if (!options_.backend.empty()) return options_.backend;
  return plan.accelerator == AcceleratorKind::kGpu ? "nccl" : "gloo";
}

void Strategy::connect(const Plan& plan) {
  ProcessGroupPtr group;
  if (const std::string name = backend(plan); !name.empty()) {
    if (name == "nccl" && plan.accelerator == AcceleratorKind::kCpu) {
      throw MisconfigurationError(
          "backend=nccl needs GPUs, but the job runs on the CPU. Use gloo.");
    }
    const Placement& placement = plan.placement;
    group = current_host().init_process_group({.backend = name,
                                               .rank = placement.rank,
                                               .world_size = placement.world_size,
                                               .main_address = placement.main_address,
                                               .main_port = placement.main_port,
                                               .timeout = options_.timeout});
  }
  ranks_ = Communicator(std::move(group), root_device_of(plan));
}

Replicas Strategy::replicas() const {
  const int count = data_communicator().world_size();
  return {.group = ranks_.rank() % (ranks_.world_size() / count), .count = count};
}

void Strategy::adopt(Module& module) {
  module_ = &module;
  module.zero_grad();
}

void Strategy::place(Module& module) {
  adopt(module);
  // On the way to a GPU, each hollow tensor gets its values in turn.
  for (const auto& [name, tensor] : internal::named_tensors(module)) {
    if (root_device().is_cpu()) internal::fill_in(tensor);
  }
  internal::move_module(module, root_device());
}

void Strategy::wrap(const Optimizers& optimizers, CallSite /*site*/) {
  optimizers_ = optimizers.optimizers();
  wrapped_ = true;
}

void Strategy::release(bool /*failed*/) {
  wrapped_ = false;
  Module* module = std::exchange(module_, nullptr);
  module->zero_grad();
  internal::move_module(*module, at::kCPU);
  for (const OptimizerPtr& optimizer : std::exchange(optimizers_, {})) {
    if (root_device().is_cuda()) internal::follow_parameters(*optimizer);
  }
}

void Strategy::share_buffers(CallSite site) const {
  std::vector<at::Tensor> buffers = module_->buffers();
  std::erase_if(buffers, internal::is_placeholder);
  internal::copy_from_rank_zero(buffers, data_communicator(),
                                internal::bucket_bytes(options_.bucket_cap_mb), "buffers", site);
}

at::Tensor Strategy::training_step(const Batch& batch, int64_t index) {
  return module_->training_step(batch, index);
}

void Strategy::backward(const at::Tensor& loss, const BackwardOptions& options, CallSite /*site*/) {
  if (!loss.defined()) return;
  if (!loss.requires_grad()) {
    throw Error("The loss depends on no parameter. To skip a batch, return an undefined tensor.");
  }
  loss.backward({}, options.retain_graph);
}

at::Tensor Strategy::gradient_norm(const torch::optim::Optimizer& optimizer) {
  return squared_gradient_norm(parameters_of(optimizer)).sqrt();
}

void Strategy::optimizer_step(torch::optim::Optimizer& optimizer) { optimizer.step(); }

Batch Strategy::evaluation_step(const Step& step, const Batch& batch) {
  return step(*module_, batch);
}

State Strategy::weights() { return state_dict(*module_); }

void Strategy::load_weights(const State& weights) { load_state_dict(*module_, weights); }

State Strategy::optimizer_state(const torch::optim::Optimizer& optimizer) {
  const auto* sharded = dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer);
  return sharded != nullptr ? sharded->state_dict() : internal::optimizer_state(optimizer);
}

void Strategy::load_optimizer_state(torch::optim::Optimizer& optimizer, const State& state) {
  internal::load_optimizer_state(optimizer, state);
}

std::vector<HeldTensor> Strategy::held_weights() {
  std::vector<HeldTensor> held;
  for (const auto& [name, tensor] : internal::named_tensors(*module_)) {
    held.push_back({name, Part::all_of(tensor.sizes()), tensor.detach()});
    held.back().part.first = ranks_.rank() == 0;
  }
  return held;
}

HeldState Strategy::held_state(const torch::optim::Optimizer& optimizer) {
  const auto* sharded = dynamic_cast<const ZeroRedundancyOptimizer*>(&optimizer);
  HeldState held{.state = internal::optimizer_state(optimizer)};
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const bool holds = sharded == nullptr || sharded->owns(std::ssize(held.parts));
    held.parts.push_back((holds ? Part::all_of : Part::none_of)(parameter.sizes()));
    held.parts.back().first = sharded != nullptr || ranks_.rank() == 0;
  }
  return held;
}

void Strategy::load_held_state(torch::optim::Optimizer& optimizer, const State& state) {
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const auto shaped = [&](int64_t index, const at::Tensor& values) {
    const at::IntArrayRef sizes = parameters[index].sizes();
    // What another rank owns is dropped again, but must first pass for whole.
    return values.numel() == parameters[index].numel() ? values.reshape(sizes)
                                                       : values.new_zeros({}).expand(sizes);
  };
  load_optimizer_state(optimizer, internal::map_optimizer_state(state, shaped));
}

}  // namespace lockstep
