// The job that wrote the sample checkpoints. Changing it would make them useless.
#pragma once

#include "lockstep/framework/lockstep.h"
#include "lockstep/testing/toys.h"

namespace lockstep::samples {

struct Model : test::ToyModel {
  Model()
      : ToyModel(Sequential(torch::nn::Linear(3, 4), torch::nn::LayerNorm(std::vector<int64_t>{4}),
                            torch::nn::Dropout(0.25), torch::nn::Linear(4, 2))) {
    register_buffer("count", at::tensor(7, at::kLong));
  }
  Optimizers configure_optimizers() override {
    const auto adam = std::make_shared<torch::optim::Adam>(parameters(), 0.01);
    return {adam, std::make_shared<StepLR>(adam, StepLROptions{.gamma = 0.5})};
  }
};

/// Two epochs of four steps on two ranks.
inline void fit(std::optional<int64_t> max_steps, const std::filesystem::path& resume,
                const std::filesystem::path& save,
                const StrategyOptions& strategy = {.name = "ddp"},
                const CheckpointOptions& checkpoint = {}, const LoggerChoice& logger = false) {
  seed_everything(1);
  Model model;
  const Batch data = test::random_data({.samples = 16, .inputs = 3});
  Trainer trainer({.devices = 2,
                   .strategy = strategy,
                   .max_epochs = 2,
                   .max_steps = max_steps,
                   .callbacks = {std::make_shared<EarlyStopping>()},
                   .logger = logger,
                   .checkpoint = checkpoint});
  trainer.fit(model,
              {DataLoader(data, {.batch_size = 2, .shuffle = true}), DataLoader(data), resume});
  if (!save.empty()) trainer.save_checkpoint(save);
}

}  // namespace lockstep::samples
