#include "lockstep/framework/strategies/internal/lone_sample.h"

#include <torch/nn/modules/batchnorm.h>

namespace lockstep::internal {
namespace {

constexpr const char* kChildName = "lockstep_lone_sample";

}  // namespace

/// A child of the batch norm, so that it hears if the step itself sets that layer's mode.
struct ScopedLoneSample::Layer : torch::nn::Module {
  void train(bool /*on*/) override { disguised = false; }

  bool disguised = true;
  torch::nn::Module* norm = nullptr;
  torch::nn::BatchNormOptions* options = nullptr;
  bool tracks_statistics = true;
  at::Tensor running_mean;
  at::Tensor batches;
};

template <typename Norm>
void ScopedLoneSample::disguise_if(const std::shared_ptr<torch::nn::Module>& module) {
  const torch::nn::Module& any = *module;
  if (typeid(any) != typeid(Norm) || !module->is_training()) return;
  auto& norm = static_cast<Norm&>(*module);
  norm.eval();
  const auto& layer =
      layers_.emplace_back(norm.register_module(kChildName, std::make_shared<Layer>()));
  layer->norm = &norm;
  layer->options = &norm.options;
  // A layer without running statistics would otherwise claim to train in any mode.
  layer->tracks_statistics = std::exchange(norm.options.track_running_stats(), true);
  layer->running_mean = norm.running_mean;
  layer->batches = norm.num_batches_tracked;
}

ScopedLoneSample::ScopedLoneSample(const torch::nn::Module& module) {
  for (const auto& each : module.modules(/*include_self=*/false)) {
    disguise_if<torch::nn::BatchNorm1dImpl>(each);
    disguise_if<torch::nn::BatchNorm2dImpl>(each);
    disguise_if<torch::nn::BatchNorm3dImpl>(each);
  }
}

ScopedLoneSample::~ScopedLoneSample() {
  for (const auto& layer : layers_) {
    layer->norm->unregister_module(kChildName);
    layer->options->track_running_stats(layer->tracks_statistics);
    if (layer->disguised) layer->norm->train();
  }
}

std::optional<double> ScopedLoneSample::begin_training_pass(const at::Tensor& running_mean) {
  const ScopedLoneSample* scope = Inherited<const ScopedLoneSample>::current();
  if (scope == nullptr) return std::nullopt;
  if (!running_mean.defined()) return 0;
  for (const auto& layer : scope->layers_) {
    if (!layer->disguised || !layer->running_mean.is_same(running_mean)) continue;
    layer->batches.add_(1);
    const std::optional<double> momentum = layer->options->momentum();
    return momentum ? *momentum : 1 / layer->batches.item<double>();
  }
  return std::nullopt;
}

}  // namespace lockstep::internal
