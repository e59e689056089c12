// The code of docs/training.md, strategies.md, checkpoints.md and weights.md.

#include "lockstep/testing/testing.h"

namespace {

namespace test = lockstep::test;

struct Regression : lockstep::Module {
  torch::Tensor training_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    return torch::mse_loss(layer(batch["x"]), batch["y"]);
  }
  void validation_step(const lockstep::Batch& batch, int64_t /*index*/) override {
    log("val_loss", torch::mse_loss(layer(batch["x"]), batch["y"]));
  }
  lockstep::Optimizers configure_optimizers() override {
    return torch::optim::SGD(parameters(), 0.1);
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(4, 1));
};

bool has_file(const char* path) { return lockstep::current_host().files().exists(path); }

TEST(Manual, TheTrainerFitsALine) {
  const auto run = test::run({.gpus_per_node = 2}, [] {
    lockstep::seed_everything(0);
    const auto make_data = [](int64_t samples) {
      const torch::Tensor x = torch::randn({samples, 4});
      return lockstep::Batch{{"x", x}, {"y", x.sum(1, /*keepdim=*/true)}};
    };
    const lockstep::DataLoader train(make_data(256), {.batch_size = 16, .shuffle = true});
    const lockstep::DataLoader validation(make_data(64), {.batch_size = 16});

    Regression model;
    lockstep::Trainer trainer({.strategy = "ddp", .max_epochs = 5});
    trainer.fit(model, train, validation);
  });
  ASSERT_THAT(run, test::Completed());
  EXPECT_LT(run.metrics.at("val_loss"), 1e-3);
}

struct Scheduled : test::ToyModel {
  lockstep::Optimizers configure_optimizers() override {
    const auto adam = std::make_shared<torch::optim::AdamW>(parameters(), 0.01);
    const auto cosine = std::make_shared<lockstep::CosineAnnealingLR>(
        adam, lockstep::CosineAnnealingLROptions{.t_max = 20});
    return {adam, cosine, {.interval = lockstep::Interval::kStep}};
  }
  void on_train_end() override {
    // After half of its steps, a cosine has halved the rate.
    EXPECT_NEAR(optimizer().param_groups()[0].options().get_lr(), 0.005, 1e-12);
  }
};

TEST(Manual, ASchedulerStepsWithTheOptimizer) {
  const auto run = test::run({}, [] {
    Scheduled model;
    lockstep::Trainer({.max_steps = 10}).fit(model);
  });
  EXPECT_THAT(run, test::Completed());
}

TEST(Manual, TwoLoggersShareAFolder) {
  const auto run = test::run({}, [] {
    test::ToyModel model;
    lockstep::Trainer trainer({.max_steps = 2,
                               .logger = {std::make_shared<lockstep::TensorBoardLogger>(),
                                          std::make_shared<lockstep::CsvLogger>()}});
    trainer.fit(model);
    EXPECT_TRUE(has_file("lockstep_logs/version_0/metrics.csv"));
    EXPECT_FALSE(has_file("lockstep_logs/version_1"));
  });
  EXPECT_THAT(run, test::Completed());
}

TEST(Manual, ZeroIsChosenByItsOptions) {
  const auto run = test::run({.gpus_per_node = 4}, [] {
    test::ToyModel model;
    const lockstep::StrategyOptions zero{.name = "zero", .stage = 3};
    lockstep::Trainer trainer({.devices = 4, .strategy = zero, .max_epochs = 1});
    trainer.fit(model);
    EXPECT_EQ(trainer.plan().strategy.zero_stage, 3);
  });
  EXPECT_THAT(run, test::Completed());
  EXPECT_EQ(run.world_size, 4);
}

struct KilledOnce : test::ToyModel {
  void on_train_batch_start(const lockstep::Batch& /*batch*/, int64_t /*index*/) override {
    if (job().global_step() == 25 && test::restart_count() == 0) throw std::runtime_error("Lost");
  }
  void on_train_start() override { EXPECT_EQ(job().global_step(), 20 * test::restart_count()); }
};

TEST(Manual, ARestartedJobGoesOnFromItsLastCheckpoint) {
  const auto run = test::run({.gpus_per_node = 2, .restarts = 1}, [] {
    KilledOnce model;
    const auto every_ten_steps = std::make_shared<lockstep::ModelCheckpoint>(
        lockstep::ModelCheckpointOptions{.dirpath = "checkpoints", .every_n_train_steps = 10});
    lockstep::Trainer trainer({.strategy = "ddp", .max_steps = 30, .callbacks = {every_ten_steps}});
    trainer.fit(model, {.ckpt_path = "last"});
  });
  EXPECT_THAT(run, test::Completed());
  EXPECT_EQ(run.restarts, 1);
}

TEST(Manual, AShardedCheckpointIsAFolder) {
  const auto run = test::run({.gpus_per_node = 2}, [] {
    test::ToyModel model;
    lockstep::Trainer trainer(
        {.max_epochs = 1,
         .checkpoint = {.format = lockstep::CheckpointFormat::kSharded, .background = true}});
    trainer.fit(model, {.ckpt_path = "last"});
    EXPECT_TRUE(has_file("lockstep_logs/version_0/checkpoints/epoch=0-step=16.ckpt/index.pt"));
  });
  EXPECT_THAT(run, test::Completed());
}

TEST(Manual, WeightsComeFromAFolderAndGoToAnother) {
  const auto run = test::run({}, [] {
    const test::ToyModel pretrained;
    lockstep::save_weights(pretrained, "Llama-3.2-1B");
    const auto model = std::make_shared<test::ToyModel>();
    const auto starts_pretrained = test::callback({.on_train_start = [&](lockstep::Job&) {
      EXPECT_TRUE(model->parameters()[0].equal(pretrained.parameters()[0]));
    }});
    lockstep::Trainer trainer({.max_steps = 2, .callbacks = {starts_pretrained}});

    lockstep::load_weights(*model, "Llama-3.2-1B");
    trainer.fit(*model);
    lockstep::save_weights(*model, "tuned", {.dtype = torch::kBFloat16});

    test::ToyModel tuned;
    lockstep::load_weights(tuned, "tuned");
    const torch::Tensor rounded = model->parameters()[0].to(torch::kBFloat16).to(torch::kFloat);
    EXPECT_TRUE(tuned.parameters()[0].equal(rounded));
  });
  EXPECT_THAT(run, test::Completed());
}

}  // namespace
