#include "lockstep/framework/strategies/internal/mesh/interleaved_pipeline.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/strategies/internal/batch_parts.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kStageActivations = "pipeline activations";
constexpr std::string_view kStageGradients = "pipeline gradients";

/// Ends a step where the next stage takes over. It is no std::exception, so that users' handlers
/// let it pass.
struct StageEnds {};

/// Gives every handle of `imitation` the values of `leaf`, and makes that its gradient's way back.
void turn_into(const at::Tensor& imitation, const at::Tensor& leaf) {
  imitation.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  imitation.set_data(leaf.variable_data());
  if (!leaf.requires_grad()) return;
  const at::AutoGradMode with_graph(true);
  torch::autograd::impl::set_gradient_edge(imitation,
                                           torch::autograd::impl::gradient_edge(leaf.alias()));
}

}  // namespace

void InterleavedPipeline::run(int unit, UnitCall& call, c10::function_ref<void()> compute) {
  const int stage = stage_of_[unit];
  if (forward_ == nullptr) {
    const SideStreams streams(mesh_.world.device());
    streams.switch_to(0);
    if (stage == mesh_.stage()) compute();
    return pipe_.broadcast_result(call, stage);
  }

  Forward& pass = *forward_;
  const std::string& path = units_[unit].path;
  const int reached = pass.latest_unit < 0 ? -1 : stage_of_[pass.latest_unit];
  if (stage < reached || stage > reached + 1) {
    misconfigured(
        "training_step calls {}, of pipeline stage {}, {}. It must go through the stages once, in "
        "the order in which their units were registered.",
        path, stage,
        reached < 0 ? "first"
                    : fmt::format("after {}, of stage {}", units_[pass.latest_unit].path, reached));
  }
  pass.latest_unit = unit;
  if (stage < mesh_.stage()) {
    imitate_result(call, pass.earlier_results, mesh_.world.device());
    call.for_each_result([&](const at::Tensor& each) { pass.imitations.add(each, path); });
    return describe_result(call, pass.leaving.words);
  }
  if (!std::exchange(pass.entered, true)) enter_stage(call);
  call.for_each_argument([&](const at::Tensor& each) { refuse_imitation(each, path); });
  if (stage > mesh_.stage()) {
    call.for_each_argument([&](const at::Tensor& each) { pass.leaving.tensors.push_back(each); });
    throw StageEnds();
  }
  compute();
  if (stage < mesh_.last_stage()) describe_result(call, pass.leaving.words);
}

// An argument that this stage has computed from real values stays, and keeps its own gradient.
void InterleavedPipeline::enter_stage(UnitCall& call) {
  Forward& pass = *forward_;
  size_t index = 0;
  call.for_each_argument([&](const at::Tensor& each) {
    if (index >= pass.arrived.tensors.size()) return;
    const at::Tensor& real = pass.arrived.tensors[index++];
    if (!each.defined() || !real.defined()) return;
    // A kernel that bypasses the dispatcher hides where its result comes from, but not its
    // gradient.
    if (pass.imitations.origin_of(each) != nullptr ||
        (real.requires_grad() && !each.requires_grad()))
      turn_into(each, real);
  });
  pass.imitations.stop_if_all_are_gone();
  const int streams = mesh_.last_stage() + 2;
  pass.streams.switch_to(pass.index * streams + 1 + mesh_.stage());
}

void InterleavedPipeline::refuse_imitation(const at::Tensor& tensor, std::string_view user) const {
  const Provenance& imitations = forward_->imitations;
  if (const std::string* origin = imitations.origin_of_a_read()) {
    misconfigured(
        "training_step reads a number that comes from {}, but pipeline stage {} does not have that "
        "unit's values. Read it inside the unit.",
        *origin, mesh_.stage());
  }
  if (const std::string* origin = imitations.origin_of(tensor)) {
    misconfigured(
        "{} needs a tensor that comes from {}, on an earlier pipeline stage. Only the arguments of "
        "a stage's first unit get there, so pass it through every unit in between.",
        user, *origin);
  }
}

InterleavedPipeline::InFlight InterleavedPipeline::forward(Module& module, const Batch& part,
                                                           double share, Forward& pass,
                                                           const Passes& passes,
                                                           const Interleaving& loop) {
  const bool is_last = mesh_.stage() == mesh_.last_stage();
  if (mesh_.stage() > 0) pass.arrived = pipe_.receive(mesh_.stage() - 1, kStageActivations);
  pass.earlier_results = pass.arrived.words;
  pass.streams.switch_to(pass.index * (mesh_.last_stage() + 2));
  forward_ = &pass;
  const auto leave = c10::make_scope_exit([this] { forward_ = nullptr; });
  const size_t logged = results_.logged.size();
  Loss loss;
  try {
    loss = take_loss(module, passes.forward(part));
  } catch (const StageEnds&) {
    take_loss(module, {});
    return {pass.arrived.tensors, std::move(pass.leaving)};
  }
  if (mesh_.last_stage() > 0 && (!is_last || !pass.entered)) {
    misconfigured("training_step has returned without calling a unit of pipeline stage {}.",
                  mesh_.stage() + (pass.entered ? 1 : 0));
  }
  refuse_imitation(loss.mean, "The loss");
  refuse_imitation(loss.tokens, "count_tokens");
  for (const LoggedCall& call : std::span(results_.logged).subspan(logged))
    refuse_imitation(call.value, "The logged value " + call.name);
  if (!loss.mean.defined()) return {pass.arrived.tensors};
  losses_.emplace_back(Loss{loss.mean.detach(), loss.tokens}, share);
  return {pass.arrived.tensors, {}, loop.weigh(loss, share)};
}

void InterleavedPipeline::backward(const InFlight& microbatch, const Parcel& gradients) const {
  if (microbatch.loss.defined() && microbatch.loss.requires_grad())
    return microbatch.loss.backward();
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> given;
  for (size_t i = 0; i < gradients.tensors.size(); ++i) {
    if (!gradients.tensors[i].defined()) continue;
    roots.push_back(microbatch.sent.tensors[i]);
    given.push_back(gradients.tensors[i]);
  }
  if (!roots.empty()) torch::autograd::backward(roots, given);
}

// Two neighbours make their transfers in one order, gradient first, so neither needs to group them.
Loss InterleavedPipeline::train(Module& module, const Batch& batch, int64_t microbatches,
                                const Passes& passes, const Interleaving& loop) {
  pipe_.site = loop.site;
  const auto forget = c10::make_scope_exit([this] {
    results_ = {};
    losses_.clear();
  });
  const int stage = mesh_.stage();
  const bool is_last = stage == mesh_.last_stage();
  const int64_t count = std::clamp<int64_t>(batch.size(), 1, microbatches);
  const int64_t ahead = std::min<int64_t>(mesh_.last_stage() - stage, count);
  {
    const SideStreams streams(mesh_.world.device());
    std::deque<InFlight> in_flight;
    for (int64_t i = 0; i < count + ahead; ++i) {
      if (i < count) {
        if (i > 0) current_host().observer().on_training_step();
        const Batch part = part_of(batch, i, count);
        const ScopedLogRecording recording(loop.logs, part.size(), results_.logged);
        Forward pass{static_cast<int>(i), streams};
        in_flight.push_back(forward(module, part, share_of(part, batch), pass, passes, loop));
      }
      Parcel gradients;
      if (i >= ahead && !is_last) gradients = pipe_.receive(stage + 1, kStageGradients);
      if (i < count && !is_last) pipe_.send(in_flight.back().sent, stage + 1, kStageActivations);
      if (i < ahead) continue;

      const InFlight oldest = std::move(in_flight.front());
      in_flight.pop_front();
      const auto run_and_send = [&] {
        backward(oldest, gradients);
        Parcel own;
        for (const at::Tensor& each : oldest.received)
          own.tensors.push_back(each.defined() ? each.grad() : each);
        if (stage > 0) pipe_.send(own, stage - 1, kStageGradients);
      };
      passes.backward(run_and_send, i + 1 == microbatches + ahead);
    }
  }
  // Ranks with other data may have had more rows.
  for (int64_t i = count; i < microbatches; ++i) passes.backward({}, i + 1 == microbatches);
  results_.loss = join_losses(losses_);
  return share_step_results(std::move(results_), module, loop.logs, mesh_, pipe_);
}

}  // namespace lockstep::internal
