#include "lockstep/framework/strategies/internal/mesh/sequential_pipeline.h"

#include <ranges>

#include <ATen/ATen.h>

#include "lockstep/framework/internal/require.h"
#include "lockstep/framework/strategies/internal/mesh/random_streams.h"

namespace lockstep::internal {
namespace {

constexpr std::string_view kActivations = "pipeline activations";
constexpr std::string_view kPipelineGradients = "pipeline gradients";

at::Tensor only_argument(UnitCall& call) {
  at::Tensor argument;
  call.for_each_argument([&](const at::Tensor& each) { argument = each; });
  return argument;
}

}  // namespace

std::pair<std::string, torch::nn::Module*> only_sequential_of(torch::nn::Module& module) {
  for (const auto& each : module.named_modules("", /*include_self=*/false)) {
    if (dynamic_cast<HasUnits*>(each->get()) == nullptr || (*each)->parameters().empty()) continue;
    for (const auto& parameter : module.named_parameters()) {
      if (parameter.key().starts_with(each.key() + ".")) continue;
      misconfigured(
          "The pipeline divides the Sequential \"{}\", but the parameter {} is outside it. Put all "
          "the layers into one Sequential, or use strategy=mesh.",
          each.key(), parameter.key());
    }
    return {each.key(), each->get()};
  }
  misconfigured(
      "The pipeline divides a lockstep::Sequential, but the module has none with parameters. For "
      "other models, use strategy=mesh.");
}

void SequentialPipeline::skip(UnitCall& call) {
  call.for_each_result([&](at::Tensor& result) { result = only_argument(call); });
}

void SequentialPipeline::run_whole(UnitCall& call) {
  const at::Tensor input = only_argument(call);
  if (input.requires_grad() && at::GradMode::is_enabled()) {
    misconfigured("The pipeline gives no gradient to its input, but that requires one. Detach it.");
  }
  const int stage = mesh_.stage();
  const SideStreams streams(mesh_.world.device());
  streams.switch_to(stage);

  const int64_t rows = input.dim() > 0 ? input.size(0) : 1;
  const int64_t count = std::clamp<int64_t>(rows, 1, microbatches_);
  Pass pass{.inputs = count > 1 ? input.tensor_split(count) : std::vector{input}};
  for (at::Tensor& piece : pass.inputs) {
    if (stage > 0) piece = pipe_.receive(stage - 1, kActivations).tensors[0];
    const std::unique_ptr<UnitCall> own = call.copy();
    // Neither a leaf nor a view, in case a layer works in place.
    own->for_each_argument([&](at::Tensor& each) { each = piece.clone(); });
    own->run();
    own->for_each_result([&](const at::Tensor& each) { pass.outputs.push_back(each); });
    if (stage < mesh_.last_stage()) pipe_.send({{pass.outputs.back()}}, stage + 1, kActivations);
  }
  at::Tensor joined;
  if (stage == mesh_.last_stage())
    joined = count > 1 ? at::cat(pass.outputs) : pass.outputs.front();
  pass.result = pipe_.broadcast({{joined}}, mesh_.last_stage(), "pipeline output").tensors[0];
  call.for_each_result([&](at::Tensor& result) { result = pass.result.clone(); });
  if (pass.result.requires_grad() && at::GradMode::is_enabled()) passes_.push_back(std::move(pass));
}

void SequentialPipeline::backward(bool retain_graph) const {
  for (const Pass& pass : passes_ | std::views::reverse) backward(pass, retain_graph);
}

void SequentialPipeline::backward(const Pass& pass, bool retain_graph) const {
  const at::Tensor whole = std::exchange(pass.result.mutable_grad(), {});
  if (!whole.defined()) return;
  const int stage = mesh_.stage();
  int64_t end = whole.dim() > 0 ? whole.size(0) : 0;
  for (size_t i = pass.outputs.size(); i-- > 0;) {
    const at::Tensor& output = pass.outputs[i];
    at::Tensor gradient = whole;
    if (stage < mesh_.last_stage()) {
      gradient = pipe_.receive(stage + 1, kPipelineGradients).tensors[0];
    } else if (pass.outputs.size() > 1) {
      end -= output.size(0);
      gradient = whole.narrow(0, end, output.size(0));
    }
    if (gradient.defined() && output.requires_grad()) output.backward(gradient, retain_graph);
    if (stage == 0) continue;
    pipe_.send({{std::exchange(pass.inputs[i].mutable_grad(), {})}}, stage - 1, kPipelineGradients);
  }
}

}  // namespace lockstep::internal
