#include "lockstep/framework/trainer/fabric.h"

#include <c10/util/ScopeExit.h>

#include "lockstep/framework/checkpoint/internal/generators.h"
#include "lockstep/framework/checkpoint/internal/placed.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/layers/internal/unit_call.h"
#include "lockstep/framework/strategies/internal/interleaving.h"
#include "lockstep/framework/trainer/internal/optimizer_checks.h"
#include "lockstep/framework/trainer/internal/setup.h"
#include "lockstep/framework/trainer/internal/token_mean.h"

namespace lockstep {

using internal::Loss;

namespace {

using internal::misconfigured;
using internal::TokenMean;

/// What strategies take for the module.
class StandIn : public Module, public internal::StandsFor {
 public:
  explicit StandIn(std::shared_ptr<torch::nn::Module> module) {
    for (const auto& each : module->named_parameters(/*recurse=*/false))
      register_parameter(each.key(), *each, each->requires_grad());
    for (const auto& each : module->named_buffers(/*recurse=*/false))
      register_buffer(each.key(), *each);
    for (const auto& each : module->named_children()) register_module(each.key(), *each);
    original = std::move(module);
  }

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return (*step)(batch);
  }

  const std::function<at::Tensor(const Batch&)>* step = nullptr;
};

TrainerOptions without_a_trainer(FabricOptions options) {
  return {.accelerator = std::move(options.accelerator),
          .devices = options.devices,
          .num_nodes = options.num_nodes,
          .strategy = std::move(options.strategy),
          .precision = std::move(options.precision),
          .environment = std::move(options.environment),
          .logger = false,
          .enable_checkpointing = false,
          .enable_progress_bar = false,
          .enable_model_summary = false};
}

}  // namespace

struct Fabric::Parts {
  explicit Parts(FabricOptions options) : setup(without_a_trainer(std::move(options))) {}

  Strategy& placed(std::string_view method) const {
    if (!setup.strategy().placed()) misconfigured("{} needs a module. Call setup first.", method);
    return setup.strategy();
  }
  Strategy& wrapped(std::string_view method) const {
    if (!placed(method).wrapped())
      misconfigured("{} needs optimizers. Call setup with them.", method);
    return setup.strategy();
  }

  at::Tensor weigh(const Loss& loss, double share) const {
    const at::Tensor weighed = TokenMean::weigh(loss, 1 / share);
    return weighed.defined() ? setup.precision().scale_loss(weighed) : weighed;
  }

  void after_backward(const Loss& loss, bool accumulate, CallSite site) {
    if (loss.mean.defined()) current_host().observer().on_loss(loss.mean);
    token_mean.count(loss);
    finite.clear();
    ++batches;
    accumulating = accumulate;
    if (accumulate) return;
    const bool counted = token_mean.has_counted();
    token_mean.finish(counted, optimizers, setup.strategy().data_communicator(), site);
    const auto count = static_cast<double>(std::exchange(batches, 0));
    if (!counted && count > 1)
      internal::scale_gradients(optimizers, at::scalar_tensor(1 / count, at::kDouble));
  }

  bool unscale(const torch::optim::Optimizer& optimizer, std::string_view method) {
    if (accumulating) misconfigured("{} comes after a batch that does not accumulate.", method);
    if (!finite.contains(&optimizer)) {
      finite[&optimizer] = setup.precision().unscale_gradients(parameters_of(optimizer),
                                                               wrapped(method).communicator());
    }
    return finite.at(&optimizer);
  }

  internal::Setup setup;
  std::optional<StandIn> module;
  Optimizers optimizers;
  TokenMean token_mean;
  int64_t batches = 0;  ///< Of this step, so far.
  bool accumulating = false;
  int64_t steps = 0;
  std::map<const torch::optim::Optimizer*, bool> finite;  ///< For those that have been unscaled.
};

Fabric::Fabric(FabricOptions options) : parts_(std::make_unique<Parts>(std::move(options))) {
  const StrategyKind& kind = parts_->setup.plan().strategy;
  if (kind.launching == Launching::kSpawn || kind.needs().several_gpus) {
    misconfigured(
        "strategy={} needs the Trainer. A Fabric has one process for each device: use ddp.",
        kind.name);
  }
  if (parts_->setup.strategy().options().join_uneven_inputs) {
    misconfigured("join_uneven_inputs needs the Trainer, which knows when the data has run out.");
  }
  parts_->setup.connect();
}

Fabric::~Fabric() {
  try {
    if (parts_->setup.strategy().placed()) parts_->setup.strategy().release(/*failed=*/true);
  } catch (const std::exception& error) {
    current_host().warn({"release_failed", error.what()});
  }
}

const Communicator& Fabric::communicator() const { return parts_->setup.strategy().communicator(); }

const Communicator& Fabric::data_communicator() const {
  return parts_->setup.strategy().data_communicator();
}

at::Device Fabric::device() const { return parts_->setup.strategy().root_device(); }

void Fabric::setup(std::shared_ptr<torch::nn::Module> module) {
  if (!module) misconfigured("setup was given no module.");
  if (parts_->setup.strategy().placed()) {
    misconfigured("This Fabric has a module already. Register both in a third, and set that up.");
  }
  StandIn& own = parts_->module.emplace(std::move(module));
  current_host().observer().on_fit_start();
  parts_->setup.precision().convert_module(own);
  parts_->setup.strategy().place(own);
}

void Fabric::setup(Optimizers optimizers, CallSite site) {
  Strategy& strategy = parts_->placed("Setting up optimizers");
  if (strategy.wrapped()) misconfigured("This Fabric has optimizers already. Set up all at once.");
  internal::drop_repeated_parameters(*parts_->module, optimizers);
  internal::check_trained_tensors(*parts_->module, optimizers, parts_->setup);
  parts_->optimizers = std::move(optimizers);
  strategy.wrap(parts_->optimizers, site);
  strategy.begin_step(site);
}

at::Tensor Fabric::forward_backward(const Batch& batch,
                                    const std::function<at::Tensor(const Batch&)>& step,
                                    const FabricBackward& options, CallSite site) {
  Strategy& strategy = parts_->wrapped("forward_backward");
  StandIn& module = *parts_->module;
  module.step = &step;
  internal::give_tokens(module, {});
  const Batch own =
      module.transfer_batch_to_device(parts_->setup.precision().convert_batch(batch), device());
  Loss loss;
  if (auto* interleaving = internal::InterleavingStrategy::of(strategy)) {
    const ScopedAutocast scope = autocast();
    const auto weigh = [&](const Loss& part, double share) { return parts_->weigh(part, share); };
    loss = interleaving->interleaved_step(own, 0, {weigh, !options.accumulate, site});
    parts_->after_backward(loss, options.accumulate, site);
  } else {
    {
      const ScopedAutocast scope = autocast();
      loss = internal::take_loss(module, strategy.training_step(own, 0));
    }
    internal::give_tokens(module, loss.tokens);
    backward(loss.mean, options, site);
  }
  return loss.mean.defined() ? loss.mean.detach() : loss.mean;
}

void Fabric::backward(const at::Tensor& loss, const FabricBackward& options, CallSite site) {
  Strategy& strategy = parts_->wrapped("backward");
  const ScopedAutocast full_precision(device().type(), std::nullopt);
  const Loss taken = internal::take_loss(*parts_->module, loss);
  strategy.backward(parts_->weigh(taken, 1), {.reduce = !options.accumulate}, site);
  parts_->after_backward(taken, options.accumulate, site);
}

void Fabric::count_tokens(const at::Tensor& tokens) {
  parts_->placed("count_tokens");
  parts_->module->count_tokens(tokens);
}

void Fabric::count_tokens(int64_t tokens) {
  parts_->placed("count_tokens");
  parts_->module->count_tokens(tokens);
}

ScopedAutocast Fabric::autocast() const {
  return {device().type(), parts_->setup.precision().autocast_dtype()};
}

at::Tensor Fabric::clip_gradients(const torch::optim::Optimizer& optimizer, double max_norm) {
  internal::require(max_norm > 0, "max_norm", max_norm, "above 0");
  parts_->unscale(optimizer, "clip_gradients");
  at::Tensor norm = parts_->wrapped("clip_gradients").gradient_norm(optimizer);
  clip_gradient_norm(parameters_of(optimizer), norm, max_norm);
  return norm;
}

bool Fabric::step(torch::optim::Optimizer& optimizer, CallSite site) {
  Strategy& strategy = parts_->wrapped("step");
  const ScopedAutocast full_precision(device().type(), std::nullopt);
  const bool finite = parts_->unscale(optimizer, "step");
  if (finite) strategy.optimizer_step(optimizer);
  // The other optimizers' gradients still have the old scale.
  if (&optimizer == parts_->optimizers.optimizers().back().get())
    parts_->setup.precision().update_scale();
  Observer& observer = current_host().observer();
  observer.on_global_step(++parts_->steps);
  observer.on_optimizer_step(*parts_->module, strategy.replicas());
  optimizer.zero_grad();
  strategy.begin_step(site);
  return finite;
}

void Fabric::evaluate(const std::function<void()>& action) {
  Strategy& strategy = parts_->placed("evaluate");
  const at::NoGradGuard no_grad;
  strategy.begin_evaluation();
  {
    const ScopedAutocast scope = autocast();
    const auto step = [&](Module& /*module*/, const Batch& /*batch*/) {
      action();
      return Batch();
    };
    strategy.evaluation_step(step, {});
  }
  strategy.end_evaluation();
}

void Fabric::save(const std::filesystem::path& path, const State& extras, CheckpointFormat format,
                  CallSite site) {
  Strategy& strategy = parts_->placed("save");
  if (parts_->accumulating) misconfigured("save would lose the gradients that are accumulating.");
  std::vector<State> schedulers;
  for (const ScheduledRate& rate : parts_->optimizers.schedulers())
    schedulers.push_back(rate.scheduler->state_dict());
  State contents;
  contents.set("global_step", parts_->steps);
  contents.set("lr_schedulers", schedulers);
  contents.set("precision", parts_->setup.precision().state_dict());
  const State own = internal::save_generators(parts_->setup.plan().own_gpus);
  contents.set("generators", communicator().gather_values(own.value(), 0, "save_checkpoint", site));
  contents.set("extras", extras);
  internal::CheckpointWriter writer;
  internal::save_checkpoint({strategy, *parts_->module, parts_->optimizers.optimizers()}, contents,
                            {.path = path, .site = site}, {.format = format}, writer);
  writer.finish();
}

State Fabric::load(const std::filesystem::path& path) {
  const auto& rates = parts_->optimizers.schedulers();
  const State contents = internal::load_checkpoint(
      {parts_->placed("load"), *parts_->module, parts_->optimizers.optimizers()}, path);
  if (!parts_->setup.strategy().wrapped())
    return contents.contains("extras") ? contents.get<State>("extras") : State();
  const std::vector<State> schedulers = contents.get_list<State>("lr_schedulers");
  if (schedulers.size() != rates.size()) {
    throw CheckpointError(fmt::format("{} holds {} schedulers, but {} have been set up.",
                                      path.string(), schedulers.size(), rates.size()));
  }
  for (size_t i = 0; i < rates.size(); ++i) rates[i].scheduler->load_state_dict(schedulers[i]);
  parts_->setup.precision().load_state_dict(contents.get<State>("precision"));
  current_host().observer().on_global_step(parts_->steps = contents.get<int64_t>("global_step"));
  if (!contents.contains("extras")) return {};  // A Trainer has saved it.
  const std::vector<State> ranks = contents.get_list<State>("generators");
  const int rank = communicator().rank();
  internal::load_generators(
      rank < std::ssize(ranks) ? ranks[rank] : internal::derive_generators(ranks.at(0), rank),
      parts_->setup.plan().own_gpus);
  parts_->setup.strategy().begin_step({});
  return contents.get<State>("extras");
}

void Fabric::release() {
  parts_->placed("release").release(/*failed=*/false);
  current_host().observer().on_fit_end(*parts_->module);
}

}  // namespace lockstep
