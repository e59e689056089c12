// Trains a small convolutional network to tell horizontal bars from vertical ones.
//
//   tools/bazel run //examples:classifier             two processes on this machine
//   torchrun --nproc-per-node 4 --no-python classifier auto     whatever the launcher started
//
// The argument is the Trainer's `devices`.

#include <iostream>

#include "lockstep/framework/lockstep.h"

namespace {

namespace nn = torch::nn;

class Classifier : public lockstep::Module {
 public:
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    torch::Tensor loss = torch::cross_entropy_loss(net_->forward(batch["images"]), batch["labels"]);
    log("loss", loss, {.prog_bar = true});
    return loss;
  }

  void validation_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("val_accuracy", accuracy(batch), {.prog_bar = true});
  }

  void test_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("test_accuracy", accuracy(batch));
  }

  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::Adam(parameters(), 0.02);
  }

 private:
  torch::Tensor accuracy(const lockstep::Batch& batch) {
    return net_->forward(batch["images"]).argmax(1).eq(batch["labels"]).to(torch::kFloat).mean();
  }

  std::shared_ptr<lockstep::Sequential> net_ =
      register_module("net", std::make_shared<lockstep::Sequential>(
                                 nn::Conv2d(1, 8, 3), nn::BatchNorm2d(8), nn::ReLU(),
                                 nn::AdaptiveMaxPool2d(1), nn::Flatten(), nn::Linear(8, 2)));
};

// Noisy 8 by 8 images with one bright row, or one bright column.
lockstep::Batch bars(int64_t count) {
  const torch::Tensor labels = torch::randint(2, {count}, torch::kLong);
  const torch::Tensor rows =
      torch::one_hot(torch::randint(8, {count}, torch::kLong), 8).view({count, 1, 8, 1});
  const torch::Tensor bar = torch::where(labels.view({count, 1, 1, 1}) == 0, rows, rows.mT());
  return {{"images", bar + 0.2 * torch::randn({count, 1, 8, 8})}, {"labels", labels}};
}

}  // namespace

int main(int count, char** arguments) try {
  lockstep::seed_everything(0);  // Every process makes the same data, and reads its own part.
  const lockstep::DataLoader train(bars(1024), {.batch_size = 16, .shuffle = true});
  const lockstep::DataLoader validation(bars(201), {.batch_size = 64});
  const lockstep::DataLoader test(bars(201), {.batch_size = 64});

  Classifier model;
  lockstep::Trainer trainer({.devices = count > 1 ? arguments[1] : "2",
                             .strategy = "ddp",
                             .max_epochs = 3,
                             .logger = false,
                             .enable_checkpointing = false});
  trainer.fit(model, train, validation);
  const double accuracy = trainer.test(model, test).at("test_accuracy");
  if (trainer.is_global_zero()) {
    std::cout << "Test accuracy on " << trainer.world_size() << " ranks: " << accuracy << '\n';
  }
  return accuracy > 0.95 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
