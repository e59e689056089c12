// Fitting, evaluating and predicting, and the options that bound them.

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

Stream stream_of(std::vector<int64_t> batches_per_rank) {
  return [lengths = std::move(batches_per_rank)](const Shard& shard) {
    return [left = lengths[shard.rank]]() mutable -> std::optional<Batch> {
      if (left-- == 0) return std::nullopt;
      return random_data({.samples = 2});
    };
  };
}

struct Counts {
  int64_t batches = 0;
  int64_t steps = 0;
  int64_t epochs = 0;
  int64_t validation_batches = 0;
  std::vector<int64_t> validated_at;
};

// Ten training batches and five validation batches in an epoch.
Counts count(TrainerOptions options, const DataLoader& train = random_loader(20)) {
  Counts counts;
  Scripted model;
  model.validate = [&](const Batch& /*batch*/, int64_t index) {
    if (model.job().phase() == Phase::kSanityCheck) return;
    ++counts.validation_batches;
    if (index == 0) counts.validated_at.push_back(counts.batches);
  };
  options.callbacks.push_back(callback({.on_train_batch_end = [&](Job&) { ++counts.batches; }}));
  Trainer trainer(quiet(options));
  trainer.fit(model, train, random_loader(10));
  counts.steps = trainer.global_step();
  counts.epochs = trainer.current_epoch();
  return counts;
}

TEST(Limits, EpochsStepsAndBatchesAreBounded) {
  EXPECT_THAT(count({.max_epochs = 2}), FieldsAre(20, 20, 2, 10, ElementsAre(10, 20)));
  EXPECT_THAT(count({.max_steps = 13}), FieldsAre(13, 13, 1, 5, ElementsAre(10)));
  EXPECT_THAT(count({.max_epochs = 1, .max_steps = 13}), FieldsAre(10, 10, 1, 5, _));
  EXPECT_THAT(count({.max_epochs = 0}), FieldsAre(0, 0, 0, 0, _));
  EXPECT_THAT(count({.max_epochs = 2, .limit_train_batches = 3, .limit_val_batches = 1}),
              FieldsAre(6, 6, 2, 2, _));
  EXPECT_THAT(count({.max_epochs = 1, .limit_train_batches = 0.4, .limit_val_batches = 0.2}),
              FieldsAre(4, 4, 1, 1, _));
  EXPECT_THAT(count({.max_epochs = 1, .limit_val_batches = 0}), FieldsAre(10, 10, 1, 0, _));
  EXPECT_THAT(count({.max_steps = 5, .limit_train_batches = 0}), FieldsAre(0, 0, 0, 0, _));
  EXPECT_THAT(count({.max_epochs = 9, .fast_dev_run = true}), FieldsAre(1, 1, 1, 1, _));
  EXPECT_THAT(count({.max_epochs = 1, .accumulate_grad_batches = 4}), FieldsAre(10, 3, 1, 5, _));
}

TEST(Limits, ValidationFollowsItsInterval) {
  EXPECT_THAT(count({.max_epochs = 2, .val_check_interval = 4}).validated_at,
              ElementsAre(4, 8, 14, 18));
  EXPECT_THAT(count({.max_epochs = 1, .val_check_interval = 0.5}).validated_at, ElementsAre(5, 10));
  EXPECT_THAT(count({.max_epochs = 5, .check_val_every_n_epoch = 2}).validated_at,
              ElementsAre(20, 40));
  EXPECT_THAT(count({.max_epochs = 3, .val_check_interval = 12, .check_val_every_n_epoch = {}})
                  .validated_at,
              ElementsAre(12, 24));
  EXPECT_THAT(
      count({.max_epochs = 1, .val_check_interval = 3, .accumulate_grad_batches = 2}).validated_at,
      ElementsAre(4, 6, 10));
}

TEST(Limits, AStreamsLastBatchTakesAStep) {
  EXPECT_THAT(count({.max_epochs = 2, .accumulate_grad_batches = 2}, DataLoader(stream_of({5}))),
              FieldsAre(10, 6, 2, 10, _));
}

TEST(Limits, AStopWaitsForTheMinimum) {
  const auto stop = callback({.on_train_batch_start = [](Job& job) { job.request_stop(); }});
  EXPECT_EQ(count({.callbacks = {stop}}).steps, 1);
  EXPECT_EQ(count({.min_steps = 13, .callbacks = {stop}}).steps, 13);
  EXPECT_EQ(count({.min_epochs = 2, .callbacks = {stop}}).steps, 20);
}

TEST(Limits, BadOnesAreRefusedByName) {
  EXPECT_THAT([] { Trainer({.max_epochs = -2}); }, Refuses("max_epochs is -2"));
  EXPECT_THAT([] { Trainer({.limit_val_batches = 1.5}); }, Refuses("limit_val_batches is 1.5"));
  EXPECT_THAT([] { Trainer({.accumulate_grad_batches = 0}); }, Refuses("accumulate_grad_batches"));
  EXPECT_THAT([] { count({.val_check_interval = 11}); }, Refuses("is 11", "10 batches"));
  EXPECT_THAT([] { count({.limit_train_batches = 0.5}, DataLoader(stream_of({5}))); },
              Refuses("limit_train_batches", "stream"));
  EXPECT_THAT([] { count({.max_steps = 1}, random_loader(0)); }, Refuses("no batch"));
}

TEST(Optimizers, OneSeveralOrWithSchedulersKeepTheirOrder) {
  Scripted model;
  const auto first = std::make_shared<torch::optim::Adam>(std::vector{model.parameters()[0]}, 0.5);
  const auto second = std::make_shared<torch::optim::SGD>(std::vector{model.parameters()[1]}, 0.25);
  const auto halving = std::make_shared<StepLR>(second, StepLROptions{.gamma = 0.5});
  model.configure = [&] { return Optimizers{first, second}.add(halving); };
  const at::Tensor before = flat(model.parameters());
  Trainer trainer(quiet({.max_epochs = 2, .limit_train_batches = 3}));
  trainer.fit(model);

  EXPECT_THAT(trainer.optimizers().optimizers(), ElementsAre(first, second));
  EXPECT_THAT(trainer.optimizers().schedulers().at(0).options,
              FieldsAre(Interval::kEpoch, 1, false, "val_loss"));
  EXPECT_EQ(second->param_groups()[0].options().get_lr(), 0.25 / 4);
  EXPECT_TRUE(flat(model.parameters()).ne(before).all().item<bool>());
}

TEST(Optimizers, APlateauSchedulerFollowsTheValidationLoss) {
  Scripted model;
  const auto optimizer = std::make_shared<torch::optim::SGD>(model.parameters(), 0.125);
  model.configure = [&] {
    return Optimizers(optimizer,
                      std::make_shared<ReduceLROnPlateau>(
                          optimizer, ReduceLROnPlateauOptions{.factor = 0.5, .patience = 0}));
  };
  model.validate = [&](const Batch&, int64_t) { model.log("val_loss", 1.0); };
  Trainer(quiet({.max_epochs = 3})).fit(model, random_loader(2), random_loader(2));
  EXPECT_EQ(optimizer->param_groups()[0].options().get_lr(), 0.125 / 4);
}

TEST(Optimizers, ManualBackwardGivesGradientsAndZeroGradRemovesThem) {
  Scripted model;
  model.automatic_optimization = false;
  model.train = [&](const Batch& batch, int64_t /*index*/) {
    const at::Tensor weight = model.parameters()[0];
    EXPECT_FALSE(weight.grad().defined());
    model.manual_backward(model.loss(batch));
    EXPECT_GT(weight.grad().abs().sum().item<double>(), 0);
    model.manual_step(model.optimizer());
    model.optimizer().zero_grad();
    return at::Tensor();
  };
  Trainer trainer(quiet({.max_steps = 3}));
  trainer.fit(model);
  EXPECT_EQ(trainer.global_step(), 3);
}

TEST(Optimizers, ClippingByValueBoundsEachChange) {
  ToyModel model;
  const at::Tensor before = flat(model.parameters());
  Trainer(quiet({.precision = 64,
                 .max_steps = 1,
                 .gradient_clip_val = 0.01,
                 .gradient_clip_algorithm = ClipAlgorithm::kValue}))
      .fit(model);
  EXPECT_NEAR(distance(flat(model.parameters()), before), 0.1 * 0.01, 1e-15);
}

TEST(Evaluation, LeavesAFrozenLayerFrozenAndTheRestTraining) {
  Scripted model(Sequential(nn::Dropout(0.5), nn::BatchNorm1d(32), nn::Linear(32, 2)));
  model.net()[1].eval();
  model.validate = [&](const Batch&, int64_t) {
    EXPECT_FALSE(model.net()[0].is_training());
    EXPECT_FALSE(at::GradMode::is_enabled());
  };
  Trainer(quiet({.max_epochs = 1})).fit(model, random_loader(4), random_loader(2));
  EXPECT_TRUE(model.net()[0].is_training());
  EXPECT_FALSE(model.net()[1].is_training());
}

TEST(Evaluation, SeveralLoadersGetTheirOwnKeys) {
  Scripted model;
  model.validate = [&](const Batch& batch, int64_t) {
    model.log("samples", batch.size(), {.reduce_fx = LogReduction::kSum});
  };
  EXPECT_THAT(
      Trainer(quiet({})).validate(model, {random_loader(3), random_loader(8)}),
      ElementsAre(Pair("samples/dataloader_idx_0", 3), Pair("samples/dataloader_idx_1", 8)));
}

struct Identity : ToyModel {
  void test_step(const Batch& batch, int64_t /*index*/) override {
    log("only_first_is_right", batch["id"].eq(0).to(at::kDouble).mean());
  }
  Batch predict_step(const Batch& batch, int64_t /*index*/) override { return batch; }
};

TEST(Evaluation, SeesEachSampleOnceAndPredictsInOrderAtAnyWorldSize) {
  for (const int world_size : {1, 2, 3, 7}) {
    const Report report = run({.gpus_per_node = 7}, [&] {
      Identity model;
      const DataLoader five(Batch{{"id", at::arange(5)}}, {.batch_size = 2, .shuffle = true});
      Trainer trainer(quiet({.devices = world_size, .strategy = "ddp"}));
      EXPECT_DOUBLE_EQ(trainer.test(model, five).at("only_first_is_right"), 0.2);
      EXPECT_TRUE(trainer.predict(model, five)["id"].equal(at::arange(5)));
    });
    EXPECT_THAT(report, Completed()) << world_size;
  }
}

struct Squares : torch::data::datasets::Dataset<Squares> {
  torch::data::Example<> get(size_t index) override {
    const at::Tensor number = at::tensor(static_cast<int64_t>(index));
    return {number, number * number};
  }
  std::optional<size_t> size() const override { return 4; }
};

TEST(Evaluation, ReadsATorchDataset) {
  Identity model;
  const Batch all =
      Trainer(quiet({})).predict(model, DataLoader(from_torch(Squares()), {.batch_size = 3}));
  EXPECT_TRUE(all["target"].flatten().equal(at::tensor({0, 1, 4, 9}, at::kLong)));
}

TEST(Shuffling, EachEpochHasANewOrderThatTheRanksDivide) {
  std::map<int64_t, std::vector<int64_t>> seen;
  const Report report = run({}, [&] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t index) {
      const Job& job = model.job();
      seen[job.current_epoch()].resize(20);
      seen[job.current_epoch()][2 * index + job.global_rank()] = batch["id"].item<int64_t>();
      return model.parameters()[0].sum() + model.parameters()[1].sum();
    };
    Trainer(quiet({.devices = 2, .strategy = "ddp", .max_epochs = 2}))
        .fit(model, DataLoader(Batch{{"id", at::arange(20)}}, {.shuffle = true}));
  });
  EXPECT_THAT(report, Completed());
  EXPECT_NE(seen[0], seen[1]);
  EXPECT_THAT(seen[0], UnorderedElementsAreArray(seen[1]));
  EXPECT_THAT(std::set(seen[0].begin(), seen[0].end()), SizeIs(20));
}

TEST(Exceptions, ReachTheHookAndThenTheCallerUnchanged) {
  struct Mine : std::runtime_error {
    using runtime_error::runtime_error;
  };
  struct Failing : ToyModel {
    void on_train_epoch_start() override { throw Mine("mine"); }
    void on_exception(const std::exception& error) override { seen = error.what(); }
    std::string seen;
  };
  const Report report = run({.gpus_per_node = 1}, [] {
    Failing model;
    EXPECT_THROW(Trainer(quiet({})).fit(model), Mine);
    EXPECT_EQ(model.seen, "mine");
    EXPECT_TRUE(model.parameters()[0].is_cpu());
  });
  EXPECT_THAT(report, Completed());
}

TEST(MixedPrecision, StepsAutocastAndWeightsStayFloat32) {
  for (const auto& [name, dtype] :
       {std::pair{"bf16-mixed", at::kBFloat16}, {"16-mixed", at::kHalf}}) {
    for (const char* accelerator : {"cpu", "gpu"}) {
      const Report report = run({.gpus_per_node = 2}, [&] {
        Scripted model;
        model.train = [&](const Batch& batch, int64_t /*index*/) {
          EXPECT_EQ(model.net().forward(batch["inputs"]).scalar_type(), dtype);
          return model.loss(batch);
        };
        Trainer trainer(quiet({.accelerator = accelerator,
                               .devices = 2,
                               .strategy = "ddp",
                               .precision = name,
                               .max_epochs = 6}));
        const double before = trainer.test(model).at("test_loss");
        trainer.fit(model);
        EXPECT_LT(trainer.test(model).at("test_loss"), before / 4);
        EXPECT_EQ(model.parameters()[0].scalar_type(), at::kFloat);
      });
      EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas())) << name << " " << accelerator;
    }
  }
}

TEST(MixedPrecision, AnOverflowOnOneRankSkipsTheStepAndLowersTheScaleOnAll) {
  const Report report = run({.gpus_per_node = 2}, [] {
    seed_everything(1);
    ToyModel model;
    const at::Tensor before = flat(model.parameters());
    const auto precision = std::make_shared<Float16MixedPrecision>(LossScaling{.init_scale = 8});
    const auto overflow = callback({.on_after_backward = [](Job& job) {
      if (job.global_rank() == 1) job.module().parameters()[1].grad().fill_(INFINITY);
    }});
    Trainer(
        quiet({.strategy = "ddp", .precision = precision, .max_steps = 1, .callbacks = {overflow}}))
        .fit(model);
    EXPECT_EQ(precision->scale(), 4);
    EXPECT_TRUE(flat(model.parameters()).equal(before));
  });
  EXPECT_THAT(report, Completed());
}

}  // namespace
}  // namespace lockstep::test
