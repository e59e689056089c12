// Shorthands for this project's own tests.
#pragma once

#include "lockstep/testing/testing.h"

namespace lockstep::test {

using namespace std::chrono_literals;
using namespace ::testing;
namespace nn = torch::nn;

/// Without a logger, default checkpoints or printing.
inline TrainerOptions quiet(TrainerOptions options) {
  if (!options.logger.object) options.logger = false;
  options.enable_checkpointing = std::ranges::any_of(options.callbacks, [](const auto& each) {
    return std::dynamic_pointer_cast<ModelCheckpoint>(each) != nullptr;
  });
  options.enable_progress_bar = options.enable_model_summary = false;
  return options;
}

template <typename... Texts>
auto Says(const Texts&... texts) {
  return AllOf(HasSubstr(texts)..., _);
}

template <typename Exception = MisconfigurationError, typename... Texts>
auto Refuses(const Texts&... texts) {
  return ThrowsMessage<Exception>(Says(texts...));
}

inline at::Tensor flat(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> pieces;
  pieces.reserve(tensors.size());
  for (const at::Tensor& each : tensors)
    pieces.push_back(each.detach().cpu().to(at::kDouble).flatten());
  return at::cat(pieces);
}

inline at::Tensor weights_of(const Report& report) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(report.weights.size());
  for (const auto& [name, tensor] : report.weights) tensors.push_back(tensor);
  return flat(tensors);
}

inline double distance(const at::Tensor& one, const at::Tensor& other) {
  return (one - other).abs().max().item<double>();
}

inline DataLoader random_loader(int64_t samples, LoaderOptions options = {.batch_size = 2},
                                uint64_t seed = 0) {
  return DataLoader(random_data({.samples = samples, .seed = seed}), options);
}

/// A ToyModel whose steps and optimizers are lambdas, where they are set.
struct Scripted : ToyModel {
  using ToyModel::ToyModel;

  at::Tensor training_step(const Batch& batch, int64_t index) override {
    return train ? train(batch, index) : ToyModel::training_step(batch, index);
  }
  void validation_step(const Batch& batch, int64_t index) override {
    validate ? validate(batch, index) : ToyModel::validation_step(batch, index);
  }
  Optimizers configure_optimizers() override {
    return configure ? configure() : ToyModel::configure_optimizers();
  }

  std::function<at::Tensor(const Batch&, int64_t)> train;
  std::function<void(const Batch&, int64_t)> validate;
  std::function<Optimizers()> configure;
};

}  // namespace lockstep::test
