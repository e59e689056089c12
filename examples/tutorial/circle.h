#pragma once

#include <iostream>

#include "lockstep/framework/lockstep.h"

// Learns whether a point lies inside the unit circle.
struct Circle : lockstep::Module {
  torch::Tensor logits(const lockstep::Batch& batch) {
    return head(torch::tanh(hidden(batch["points"])));
  }
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return torch::cross_entropy_loss(logits(batch), batch["inside"]);
  }
  void test_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("accuracy", logits(batch).argmax(1).eq(batch["inside"]).to(torch::kFloat).mean());
  }
  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::Adam(parameters(), 0.05);
  }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(2, 16));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, 2));
};

inline lockstep::DataLoader random_points(int64_t count) {
  const torch::Tensor points = torch::randn({count, 2});
  const torch::Tensor inside = points.square().sum(1).lt(1).to(torch::kLong);
  return lockstep::DataLoader(lockstep::Batch{{"points", points}, {"inside", inside}},
                              {.batch_size = 32});
}

template <typename Model>
void fit_and_test() {
  lockstep::seed_everything(0);  // Every rank makes the same points, and reads its own share.
  Model model;
  lockstep::Trainer trainer({.strategy = "ddp", .max_epochs = 5});
  trainer.fit(model, random_points(2048));
  const double accuracy = trainer.test(model, random_points(500)).at("accuracy");
  if (trainer.is_global_zero()) std::cout << "Accuracy: " << accuracy << '\n';
}
