#include "lockstep/framework/strategies/internal/pipeline_strategy.h"

#include <numeric>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/weights.h"
#include "lockstep/framework/collectives/internal/agreement.h"
#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/shared_memory.h"
#include "lockstep/framework/optim/clipping.h"
#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/optim/zero_redundancy_optimizer.h"
#include "lockstep/framework/state/internal/deferred.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kActivations = "pipeline activations";
constexpr std::string_view kPipelineGradients = "pipeline gradients";

template <typename... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw MisconfigurationError(fmt::format(format, std::forward<Arguments>(arguments)...));
}

Sequential& find_net(Module& module) {
  for (const auto& [path, net] : outermost_sequentials(module)) {
    if (net->parameters().empty()) continue;
    for (const auto& parameter : module.named_parameters()) {
      if (parameter.key().starts_with(path + ".")) continue;
      refuse(
          "The pipeline divides the Sequential \"{}\", but the parameter {} is outside it. Put "
          "all the layers into one Sequential.",
          path, parameter.key());
    }
    return *net;
  }
  refuse("The pipeline divides a lockstep::Sequential, but the module has none with parameters.");
}

void reseed(c10::function_ref<void()> change) {
  Observer& observer = current_host().observer();
  observer.on_reseed_start();
  change();
  observer.on_reseed_end();
}

}  // namespace

std::vector<int64_t> even_balance(int64_t layers, int64_t stages) {
  std::vector<int64_t> balance(stages, layers / stages);
  std::fill_n(balance.begin(), layers % stages, layers / stages + 1);
  return balance;
}

int PipelineStrategy::stage_count(const Plan& plan) const {
  return options().balance.empty() ? plan.placement.world_size
                                   : static_cast<int>(options().balance.size());
}

void PipelineStrategy::check(const Plan& plan) const {
  const std::vector<int64_t>& balance = options().balance;
  const int world_size = plan.placement.world_size;
  const int stages = stage_count(plan);
  if (std::ranges::any_of(balance, [](int64_t layers) { return layers < 1; })) {
    refuse("Pipeline balance {} has an empty stage. Give each at least one layer.", balance);
  }
  if (stages > world_size) {
    refuse("Pipeline balance {} has {} stages, but the job has {} devices.", balance, stages,
           world_size);
  }
  if (world_size % stages != 0) {
    refuse(
        "Pipeline balance {} has {} stages, which do not divide the job's {} devices into whole "
        "pipelines.",
        balance, stages, world_size);
  }
}

void PipelineStrategy::connect(const Plan& plan) {
  Strategy::connect(plan);
  const int world_size = plan.placement.world_size;
  const int stages = stage_count(plan);
  const int rank = plan.placement.rank;
  const auto every = [&](int first, int count, int step) {
    if (count == world_size) return communicator();
    if (count == 1 || !communicator().process_group()) return Communicator(nullptr, root_device());
    SubgroupOptions group;
    for (int i = 0; i < count; ++i) group.ranks.push_back(first + i * step);
    return Communicator(current_host().new_group(communicator().process_group(), group),
                        root_device());
  };
  pipe_ = Pipe(every(rank - rank % stages, stages, 1));
  pipelines_ = every(rank % stages, world_size / stages, stages);
}

void PipelineStrategy::assign_layers(Module& module) {
  Sequential& net = find_net(module);
  const auto layers = static_cast<int64_t>(net.size());
  const int stages = last_stage() + 1;
  if (options().balance.empty() && layers < stages) {
    refuse(
        "The pipeline has a stage for each of {} devices, but the Sequential has only {} layers.",
        stages, layers);
  }
  const auto balance = options().balance.empty() ? even_balance(layers, stages) : options().balance;
  if (const int64_t sum = std::reduce(balance.begin(), balance.end()); sum != layers) {
    refuse("Pipeline balance {} sums to {}, but the Sequential has {} layers.", balance, sum,
           layers);
  }
  stage_of_.clear();
  size_t layer = 0;
  for (int each = 0; each < stages; ++each) {
    if (each == stage()) first_layer_ = layer;
    for (const size_t end = layer + balance[each]; layer < end; ++layer) {
      for (const auto& [name, tensor] : named_tensors(net[layer])) {
        if (stage_of_.emplace(tensor.unsafeGetTensorImpl(), each).first->second == each) continue;
        refuse(
            "{} of layer {} is tied to a layer of another pipeline stage. Untie it, or change "
            "the balance.",
            name, layer);
      }
    }
    if (each == stage()) end_layer_ = layer;
  }
  net_ = &net;
}

bool PipelineStrategy::holds(const at::Tensor& tensor) const {
  const auto found = stage_of_.find(tensor.unsafeGetTensorImpl());
  return found == stage_of_.end() || found->second == stage();
}

void PipelineStrategy::refuse_ties_across_stages(const SharedMemory& shared) const {
  shared.refuse("the pipeline", [&](const at::Tensor& one, const at::Tensor& other) {
    const auto stage_of = [&](const at::Tensor& tensor) {
      const auto found = stage_of_.find(tensor.unsafeGetTensorImpl());
      return found == stage_of_.end() ? -1 : found->second;
    };
    return stage_of(one) == stage_of(other);
  });
}

void PipelineStrategy::place(Module& module) {
  check_same_model(module, communicator(), {});
  assign_layers(module);
  refuse_ties_across_stages(shared_.emplace(module));
  adopt(module);
  watch_.emplace("another pipeline stage holds it.");
  for (const auto& [name, tensor] : named_tensors(module)) {
    if (holds(tensor) || is_placeholder(tensor)) continue;
    originals_.keep(tensor);
    tensor.set_data(placeholder_like(tensor, root_device()));
    watch_->add(name, tensor);
  }
  Strategy::place(module);
  set_runner(*net_, this);
  share_generators({});
}

std::vector<int> PipelineStrategy::gpus() const {
  return root_device().is_cuda() ? std::vector<int>{root_device().index()} : std::vector<int>();
}

// The input is the first stage's and the target the last one's, so noise or a mask that goes into
// both must be drawn alike on all.
void PipelineStrategy::share_generators(CallSite site) const {
  const State first(
      pipe_.stages().broadcast_value(save_generators(gpus()).value(), 0, "generators", site));
  reseed([&] { load_generators(first, gpus()); });
}

void PipelineStrategy::begin_evaluation() {
  share_buffers({});
  share_generators({});
}

void PipelineStrategy::wrap(const Optimizers& optimizers, CallSite site) {
  site_ = site;
  refuse_ties_across_stages(SharedMemory(module()));
  for (const OptimizerPtr& optimizer : optimizers.optimizers()) {
    if (std::dynamic_pointer_cast<ZeroRedundancyOptimizer>(optimizer)) {
      refuse(
          "The pipeline divides the optimizer's state itself. Remove the ZeroRedundancyOptimizer.");
    }
    // Some optimizers make state for all their parameters beforehand.
    if (!optimizer->state().empty())
      load_optimizer_state(*optimizer, internal::optimizer_state(*optimizer));
  }
  own_layers_ = std::make_shared<torch::nn::Module>();
  const auto layers = net_->children();
  for (size_t i = first_layer_; i < end_layer_; ++i)
    own_layers_->register_module(std::to_string(i), layers[i]);
  // Gradients are reduced once the backward pass is over, so only the reducer's own count can tell
  // a parameter that no pipeline has used, and that must get no gradient.
  ddp_.emplace(*own_layers_, pipelines_.world_size() > 1 ? pipelines_ : Communicator(),
               DdpOptions{.find_unused_parameters = true, .bucket_cap_mb = options().bucket_cap_mb},
               site);
  Strategy::wrap(optimizers, site);
}

void PipelineStrategy::release(bool failed) {
  if (!failed) watch_->warn();
  watch_.reset();
  passes_.clear();
  ddp_.reset();
  own_layers_.reset();
  set_runner(*net_, nullptr);
  module().zero_grad();
  if (!failed) {
    const State all = weights();
    for (const auto& [name, tensor] : named_tensors(module())) {
      if (!holds(tensor)) tensor.set_data(all.get<at::Tensor>(name));
    }
    shared_->restore();
    originals_.clear();
  }
  originals_.restore();
  Strategy::release(failed);
}

void PipelineStrategy::begin_step(CallSite site) {
  ddp_->broadcast_buffers(site);
  share_generators(site);
}

at::Tensor PipelineStrategy::training_step(const Batch& batch, int64_t index) {
  passes_.clear();
  return watch_->training_step([&] { return Strategy::training_step(batch, index); });
}

Batch PipelineStrategy::evaluation_step(const Step& step, const Batch& batch) {
  return watch_->evaluation_step([&] { return Strategy::evaluation_step(step, batch); });
}

at::Tensor PipelineStrategy::run(Sequential& net, at::Tensor input) {
  if (input.requires_grad() && at::GradMode::is_enabled()) {
    refuse("The pipeline gives no gradient to its input, but that requires one. Detach it.");
  }
  // The layers, which differ between stages, draw from a stream of their own. One draw from the
  // shared stream makes that another in each pass.
  State shared;
  reseed([&] {
    at::rand({1});
    shared = save_generators(gpus());
    load_generators(derive_generators(shared, stage()), gpus());
  });
  const auto restore =
      c10::make_scope_exit([&] { reseed([&] { load_generators(shared, gpus()); }); });

  const int64_t rows = input.dim() > 0 ? input.size(0) : 1;
  const int64_t count = std::clamp<int64_t>(rows, 1, options().microbatches.value_or(1));
  Pass pass{.inputs = count > 1 ? input.tensor_split(count) : std::vector{input}};
  for (at::Tensor& piece : pass.inputs) {
    if (stage() > 0) piece = pipe_.receive(stage() - 1, kActivations, site_);
    at::Tensor x = piece.clone();  // Neither a leaf nor a view, in case a layer works in place.
    for (size_t i = first_layer_; i < end_layer_; ++i) x = run_layer(net, i, std::move(x));
    if (stage() < last_stage()) pipe_.send(x, stage() + 1, kActivations, site_);
    pass.outputs.push_back(std::move(x));
  }
  at::Tensor joined;
  if (stage() == last_stage()) joined = count > 1 ? at::cat(pass.outputs) : pass.outputs.front();
  pass.result = pipe_.broadcast(joined, last_stage(), "pipeline output", site_);
  at::Tensor result = pass.result.clone();
  if (result.requires_grad()) passes_.push_back(std::move(pass));
  return result;
}

void PipelineStrategy::run_backward(const Pass& pass, bool retain_graph) {
  const at::Tensor whole = std::exchange(pass.result.mutable_grad(), {});
  if (!whole.defined()) return;
  int64_t end = whole.dim() > 0 ? whole.size(0) : 0;
  for (size_t i = pass.outputs.size(); i-- > 0;) {
    const at::Tensor& output = pass.outputs[i];
    at::Tensor gradient = whole;
    if (stage() < last_stage()) {
      gradient = pipe_.receive(stage() + 1, kPipelineGradients, site_);
    } else if (pass.outputs.size() > 1) {
      end -= output.size(0);
      gradient = whole.narrow(0, end, output.size(0));
    }
    if (gradient.defined() && output.requires_grad()) output.backward(gradient, retain_graph);
    if (stage() == 0) continue;
    pipe_.send(std::exchange(pass.inputs[i].mutable_grad(), {}), stage() - 1, kPipelineGradients,
               site_);
  }
}

void PipelineStrategy::backward(const at::Tensor& loss, const BackwardOptions& options,
                                CallSite site) {
  site_ = site;
  watch_->check(loss);
  Strategy::backward(loss, options, site);
  for (size_t i = passes_.size(); i-- > 0;) run_backward(passes_[i], options.retain_graph);
  shadow_batch(options.reduce, site);
}

void PipelineStrategy::shadow_batch(bool reduce, CallSite site) {
  if (reduce) ddp_->reduce_gradients(site);
}

std::vector<at::Tensor> PipelineStrategy::parameters_with_gradients_elsewhere() {
  std::vector<at::Tensor> parameters = module().parameters();
  std::erase_if(parameters, [&](const at::Tensor& each) { return holds(each); });
  return parameters;
}

void PipelineStrategy::optimizer_step(torch::optim::Optimizer& optimizer) {
  originals_.forget_values();
  optimizer.step();
}

at::Tensor PipelineStrategy::gradient_norm(const torch::optim::Optimizer& optimizer) {
  const at::Tensor squares = squared_gradient_norm(parameters_of(optimizer)).to(root_device());
  pipe_.stages().all_reduce(squares, Communicator::Op::SUM, "gradient norm", site_);
  return squares.sqrt();
}

State PipelineStrategy::weights() {
  State all;
  for (const auto& [name, tensor] : named_tensors(module())) {
    const auto owner = stage_of_.find(tensor.unsafeGetTensorImpl());
    if (owner == stage_of_.end()) {
      all.set(name, tensor.detach());
    } else if (is_deferring()) {
      all.set(name, send_to_rank_zero(tensor, tensor.sizes(), owner->second, pipe_.stages(),
                                      "weights", site_));
    } else {
      all.set(name, pipe_.broadcast(tensor.detach(), owner->second, "weights", {}).cpu());
    }
  }
  return all;
}

void PipelineStrategy::load_weights(const State& weights) {
  for (const auto& [name, tensor] : named_tensors(module())) {
    if (holds(tensor)) tensor.detach().copy_(weights.get<at::Tensor>(name));
  }
}

State PipelineStrategy::optimizer_state(const torch::optim::Optimizer& optimizer) {
  return gather_optimizer_state(optimizer, pipe_.stages(), site_);
}

void PipelineStrategy::load_optimizer_state(torch::optim::Optimizer& optimizer,
                                            const State& state) {
  internal::load_optimizer_state(optimizer, state,
                                 {stage(), [&](const at::Tensor& each) { return holds(each); }});
}

}  // namespace lockstep::internal
