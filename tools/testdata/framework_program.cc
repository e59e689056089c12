// Links only the framework. Its argument is a strategy, or "hang" for a barrier on rank 1 alone.

#include <span>

#include "lockstep/framework/lockstep.h"

namespace {

struct Line : lockstep::Module {
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return layer(batch["x"]).square().mean();
  }
  void on_train_end() override {
    if (hangs && job().global_rank() == 1) job().communicator().barrier();
  }
  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::SGD(parameters(), 0.1);
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(2, 1));
  bool hangs = false;
};

}  // namespace

int main(int count, char** arguments) {
  const std::string choice = std::span(arguments, count).back();
  lockstep::seed_everything(0);
  Line model;
  model.hangs = choice == "hang";
  lockstep::Trainer({.strategy = model.hangs ? "ddp" : choice,
                     .max_steps = 3,
                     .logger = false,
                     .enable_checkpointing = false})
      .fit(model, lockstep::DataLoader(lockstep::Batch{{"x", torch::randn({8, 2})}}));
}
