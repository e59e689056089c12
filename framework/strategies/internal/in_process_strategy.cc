#include "lockstep/framework/strategies/internal/in_process_strategy.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/framework/checkpoint/internal/fit.h"
#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/layers/internal/hollow.h"
#include "lockstep/framework/layers/without_storage.h"
#include "lockstep/framework/metrics/internal/metric_access.h"
#include "lockstep/framework/module/internal/job_internals.h"
#include "lockstep/framework/strategies/internal/batch_parts.h"

namespace lockstep::internal {
namespace {

std::vector<at::Tensor> tensors_of(const Module& module) {
  std::vector<at::Tensor> tensors = module.parameters();
  std::ranges::copy(module.buffers(), std::back_inserter(tensors));
  return tensors;
}

std::shared_ptr<Module> checked_replica(const Module& module, bool hollow) {
  const State generators = save_generators({});  // Its initial values must not shift the job's.
  std::shared_ptr<Module> replica =
      hollow ? without_storage([&] { return module.replicate(); }) : module.replicate();
  load_generators(generators, {});
  try {
    if (!replica || replica.get() == &module) throw CheckpointError("It is not a new module.");
    check_state_dict(*replica, state_dict(module));
    if (replica->modules(false).size() != module.modules(false).size()) {
      throw CheckpointError("It has another number of submodules.");
    }
    const auto same = [](const at::Tensor& one, const at::Tensor& other) {
      return !one.is_same(other);
    };
    if (!std::ranges::equal(tensors_of(module), tensors_of(*replica), same)) {
      throw CheckpointError("It shares layers with the original, as a copy constructor's does.");
    }
  } catch (const CheckpointError& error) {
    throw MisconfigurationError(
        fmt::format("What {}::replicate returns is no replica. {}", module.name(), error.what()));
  }
  return replica;
}

}  // namespace

void InProcessStrategy::place(Module& module) {
  const std::vector<int>& gpus = module.job().plan().own_gpus;
  adopt(module);
  const bool hollow = std::ranges::any_of(tensors_of(module), hollow_of);
  for (size_t i = 1; i < gpus.size(); ++i) {
    const Replica& replica = replicas_.emplace_back(Replica{
        checked_replica(module, hollow), {at::kCUDA, static_cast<c10::DeviceIndex>(gpus[i])}});
    attachments_.emplace_back(*replica.module, module.job());
    const std::vector<at::Tensor> tensors = tensors_of(module);
    const std::vector<at::Tensor> copies = tensors_of(*replica.module);
    for (size_t k = 0; k < tensors.size(); ++k) {
      // A hollow copy need not draw values that its first update would replace.
      const at::Tensor& values = hollow_of(copies[k]) != nullptr ? tensors[k] : copies[k];
      copies[k].set_data(values.detach().to(tensors[k].scalar_type()));
    }
    replica.module->to(replica.device);
    const auto layers = module.modules(/*include_self=*/false);
    const auto layer_copies = replica.module->modules(/*include_self=*/false);
    for (size_t k = 0; k < layers.size(); ++k) {
      if (auto* metric = layer_copies[k]->as<Accumulator>())
        MetricAccess::set_original(*metric, *layers[k]->as<Accumulator>());
    }
  }
  DdpStrategy::place(module);
}

void InProcessStrategy::wrap(const Optimizers& optimizers, CallSite site) {
  if (!replicas_.empty() && !module().automatic_optimization) {
    throw MisconfigurationError(fmt::format(
        "strategy={} runs training_step once for each GPU, so it needs automatic optimization. "
        "Use ddp.",
        kind().name));
  }
  DdpStrategy::wrap(optimizers, site);
}

void InProcessStrategy::release(bool failed) {
  attachments_.clear();
  replicas_.clear();
  DdpStrategy::release(failed);
}

void InProcessStrategy::update(const Replica& replica) const {
  const std::vector<at::Tensor> tensors = tensors_of(module());
  const std::vector<at::Tensor> copies = tensors_of(*replica.module);
  for (size_t i = 0; i < tensors.size(); ++i) {
    copies[i].detach().copy_(tensors[i].detach());
    copies[i].set_requires_grad(tensors[i].requires_grad());
  }
  replica.module->train(module().is_training());
  const auto layers = module().modules(/*include_self=*/false);
  const auto layer_copies = replica.module->modules(/*include_self=*/false);
  for (size_t i = 0; i < layers.size(); ++i) layer_copies[i]->train(layers[i]->is_training());
}

void InProcessStrategy::run_parts(const Batch& batch,
                                  const std::function<void(Module&, const Batch&)>& step) {
  const int64_t size = batch.size();
  const int64_t parts = std::clamp<int64_t>(size, 1, std::ssize(replicas_) + 1);
  for (int64_t i = 1; i < parts; ++i) update(replicas_[i - 1]);
  LogBook& logs = internals_of(module().job()).logs();
  RunningTotals step_values;
  const auto restore =
      c10::make_scope_exit([&, context = logs.context] { logs.context = context; });
  logs.context.parts = &step_values;
  for (int64_t i = 0; i < parts; ++i) {
    const at::Device device = i == 0 ? root_device() : replicas_[i - 1].device;
    const Batch part = part_of(batch, i, parts).map([&](const at::Tensor& rows) {
      return rows.is_cuda() ? rows.to(device) : rows;
    });
    logs.context.batch_size = part.size();
    const c10::DeviceGuard current(device);
    step(i == 0 ? module() : *replicas_[i - 1].module, part);
  }
  logs.join_parts(step_values, data_communicator());
}

at::Tensor InProcessStrategy::training_step(const Batch& batch, int64_t index) {
  if (replicas_.empty()) return DdpStrategy::training_step(batch, index);
  std::vector<std::pair<Loss, double>> losses;
  run_parts(batch, [&](Module& module, const Batch& part) {
    const at::Tensor loss = module.training_step(part, index);
    if (!loss.defined()) return;
    losses.emplace_back(take_loss(module, loss.to(root_device())), share_of(part, batch));
  });
  const Loss total = join_losses(losses);
  give_tokens(module(), total.tokens);
  return total.mean;
}

void InProcessStrategy::backward(const at::Tensor& loss, const BackwardOptions& options,
                                 CallSite site) {
  if (replicas_.empty() || !loss.defined() || !loss.requires_grad()) {
    if (communicator().process_group()) return DdpStrategy::backward(loss, options, site);
    // NOLINTNEXTLINE(bugprone-parent-virtual-call): alone, there is nothing to reduce.
    return Strategy::backward(loss, options, site);
  }
  loss.backward({}, options.retain_graph);
  const std::vector<at::Tensor> parameters = module().parameters();
  std::vector<at::Tensor> sums(parameters.size());
  for (const Replica& replica : replicas_) {
    const std::vector<at::Tensor> copies = replica.module->parameters();
    for (size_t i = 0; i < copies.size(); ++i) {
      if (!copies[i].grad().defined()) continue;
      const at::Tensor gradient = std::exchange(copies[i].mutable_grad(), {}).to(root_device());
      sums[i] = sums[i].defined() ? sums[i] + gradient : gradient;
    }
  }
  // The replicas' gradients go in through autograd, where DDP sees them arrive.
  at::Tensor carrier = at::zeros({}, root_device());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (sums[i].defined()) {
      carrier = carrier + (parameters[i] * sums[i]).sum();
    } else if (parameters[i].grad().defined()) {
      carrier = carrier + parameters[i].sum() * 0;
    }
  }
  DdpStrategy::backward(carrier, {.reduce = options.reduce}, site);
}

Batch InProcessStrategy::evaluation_step(const Step& step, const Batch& batch) {
  if (replicas_.empty()) return DdpStrategy::evaluation_step(step, batch);
  std::vector<Batch> outputs;
  run_parts(batch, [&](Module& module, const Batch& part) {
    outputs.push_back(
        step(module, part).map([&](const at::Tensor& rows) { return rows.to(root_device()); }));
  });
  return concatenate(outputs);
}

}  // namespace lockstep::internal
