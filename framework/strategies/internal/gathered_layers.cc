#include "lockstep/framework/strategies/internal/gathered_layers.h"

#include "lockstep/framework/errors.h"
#include "lockstep/framework/strategies/internal/replicas.h"

namespace lockstep::internal {

GatheredLayers::GatheredLayers(torch::nn::Module& module, const Communicator& ranks,
                               Originals& originals)
    : ranks_(ranks), held_(module.modules(/*include_self=*/false)) {
  std::map<const void*, int> uses;  // By address, since set_data ties tensors too.
  for (const at::Tensor& parameter : module.parameters()) ++uses[parameter.const_data_ptr()];
  for (const auto& [path, net] : outermost_sequentials(module)) {
    std::vector<Layer>& layers = nets_[net];
    for (size_t i = 0; i < net->size(); ++i) {
      std::map<at::ScalarType, int> by_dtype;
      Layer& layer = layers.emplace_back();
      for (const auto& parameter : (*net)[i].named_parameters()) {
        if (uses[parameter->const_data_ptr()] > 1) continue;
        const auto [unit, added] = by_dtype.emplace(parameter->scalar_type(), units_.size());
        if (added) {
          layer.push_back(unit->second);
          units_.emplace_back(ranks, /*transient=*/true);
        }
        originals.keep(*parameter);
        units_[unit->second].add(path + "." + std::to_string(i) + "." + parameter.key(), *parameter,
                                 {});
      }
    }
  }
  if (units_.empty()) {
    throw MisconfigurationError(
        "ZeRO stage 3 gathers the layers of a lockstep::Sequential one at a time, but the module "
        "has none with parameters. Put its layers into one, or set stage=2.");
  }
  for (const auto& [net, layers] : nets_) set_runner(*net, this);
}

GatheredLayers::~GatheredLayers() {
  for (const auto& [net, layers] : nets_) set_runner(*net, nullptr);
}

at::Tensor GatheredLayers::run(Sequential& net, at::Tensor input) {
  const std::vector<Layer>& layers = nets_.at(&net);
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    for (const int unit : layer) obtain(unit, Need::kGather);
    const auto producer = input.grad_fn();
    input = run_layer(net, i, std::move(input));
    if (layer.empty()) continue;
    // A view may be of a parameter, and loses its hook if the next layer changes it in place. An
    // input that was handed on would fire the hooks of two layers in the wrong order.
    if (input.is_view() || input.is_leaf() || input.grad_fn() == producer) input = input.clone();
    for (const int unit : layer) units_[unit].release();
    if (!input.requires_grad()) continue;
    input.register_hook([self = std::weak_ptr(self_), &layer](const at::Tensor& /*gradient*/) {
      if (const auto alive = self.lock()) (*alive)->begin_backward(layer);
    });
  }
  return input;
}

// Autograd runs the latest nodes first, so the layer after this one is done.
void GatheredLayers::begin_backward(const Layer& layer) {
  end_backward();
  for (const int unit : layer) obtain(unit, Need::kGather);
  in_backward_ = &layer;
}

void GatheredLayers::end_backward() {
  if (in_backward_ == nullptr) return;
  for (const int unit : *std::exchange(in_backward_, nullptr)) {
    units_[unit].release();
    if (units_[unit].has_gradients()) obtain(unit, Need::kReduce);
  }
}

void GatheredLayers::finish() {
  end_backward();
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (units_[unit].has_gradients()) obtain(unit, Need::kReduce);
  }
  while (uneven_ && negotiate(0) != 0) {
  }
}

void GatheredLayers::obtain(int unit, Need need) {
  const int request = 2 * (unit + 1) + static_cast<int>(need);
  if (!uneven_) return serve(request, /*own=*/true);
  while (negotiate(request) != request) {
  }
}

int GatheredLayers::negotiate(int request) {
  const auto agreed = static_cast<int>(ranks_.reduce_numbers(
      {static_cast<double>(request)}, Communicator::Op::MAX, "which layer is next", site_)[0]);
  if (agreed != 0) serve(agreed, agreed == request);
  return agreed;
}

void GatheredLayers::serve(int request, bool own) {
  ShardedParameters& unit = units_[request / 2 - 1];
  if (static_cast<Need>(request % 2) == Need::kGather) {
    unit.gather(site_, /*keep=*/own);
  } else {
    unit.reduce_gradients(uneven_, site_);
  }
}

}  // namespace lockstep::internal
