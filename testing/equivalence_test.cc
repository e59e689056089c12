// The two one-line assertions: each holds for a right module, and names the place in a wrong one.

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

MATCHER_P(FailsSaying, message, "") {
  *result_listener << arg.message();
  return !arg && Value(std::string(arg.message()), message);
}

struct Shuffled : ToyModel {
  using ToyModel::ToyModel;
  std::optional<DataLoader> train_dataloader() override {
    return random_loader(30, {.batch_size = 3, .shuffle = true});
  }
};

struct Normalized : Shuffled {
  Normalized() : Shuffled(Sequential(nn::Linear(32, 4), nn::BatchNorm1d(4), nn::Linear(4, 2))) {}
};

TEST(TrainsLikeOneProcess, HoldsAcrossEpochsWithPaddingAndShortBatches) {
  EXPECT_TRUE(trains_like_one_process<Shuffled>({.ranks = 4}));
  EXPECT_TRUE(trains_like_one_process<Shuffled>({.configure = [](TrainerOptions& options) {
    options.strategy = "ddp_sharded_spawn";
    options.accumulate_grad_batches = 2;
  }}));
}

TEST(TrainsLikeOneProcess, NamesBatchNormUnlessItIsSynced) {
  EXPECT_THAT(trains_like_one_process<Normalized>({.steps = 4}),
              FailsSaying(Says("After step 1,", "in net.1.running_mean by", "sync_batchnorm")));
  EXPECT_TRUE(trains_like_one_process<Normalized>(
      {.steps = 4, .configure = [](TrainerOptions& options) { options.sync_batchnorm = true; }}));
}

TEST(TrainsLikeOneProcess, NamesTheFirstStepWhoseLossIsASum) {
  struct Summing : ToyModel {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      return loss(batch) * (job().global_step() >= 2 ? batch.size() : 1);
    }
  };
  EXPECT_THAT(trains_like_one_process<Summing>(),
              FailsSaying(Says("After step 3,", "net.0.weight")));
}

EquivalenceOptions accumulating(int64_t batches, int ranks = 2, int64_t steps = 1) {
  return {ranks, steps,
          [=](TrainerOptions& options) { options.accumulate_grad_batches = batches; }};
}

EquivalenceOptions in_precision(const std::string& precision) {
  return {.configure = [=](TrainerOptions& options) { options.precision = precision; }};
}

TEST(TrainsLikeOneProcess, SaysThatGatheredFeaturesGiveAShareOfTheUpdate) {
  struct Gathering : ToyModel {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      const at::Tensor own = net().forward(batch["inputs"]);
      std::vector<at::Tensor> all = job().communicator().all_gather(own.detach());
      all[job().global_rank()] = own;
      return at::cat(all).logsumexp(0).mean();
    }
  };
  for (const int ranks : {2, 3}) {
    EXPECT_THAT(trains_like_one_process<Gathering>({.ranks = ranks, .steps = 2}),
                FailsSaying(Says("After step 1,", "update is 1/" + std::to_string(ranks),
                                 "1/world size", "gathered")));
  }
}

TEST(TrainsLikeOneProcess, SaysByWhichFactorAnUpdateIsOff) {
  struct Scaled : ToyModel {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      return loss(batch) * job().world_size();
    }
  };
  EXPECT_THAT(trains_like_one_process<Scaled>({.ranks = 3, .steps = 1}),
              FailsSaying(Says("update is 3 times", "the world size")));
  struct Summing : ToyModel {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      return loss(batch) * batch.size();
    }
  };
  EXPECT_THAT(trains_like_one_process<Summing>(accumulating(3)),
              FailsSaying(Says("update is 1/6", "a sum")));
}

TEST(TrainsLikeOneProcess, AMeanOverEachBatchsTokensIsNotThatOfTheWholeBatch) {
  // Every other pair of rows has one real token of three.
  struct Padded : Module {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      return ((w - batch["y"]).square() * batch["real"]).sum() / batch["real"].sum();
    }
    Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), 0.5); }
    std::optional<DataLoader> train_dataloader() override {
      const at::Tensor y = torch::tensor({{4.F, 0.F, 0.F}, {0.F, 0.F, 0.F}});
      const at::Tensor real = torch::tensor({{1.F, 0.F, 0.F}, {1.F, 1.F, 1.F}});
      return DataLoader(
          Batch{{"y", y.repeat_interleave(2, 0)}, {"real", real.repeat_interleave(2, 0)}});
    }
    at::Tensor w = register_parameter("w", at::zeros({1}));
  };
  // The mean of the two batches' means is 2, and that of all eight tokens 1.
  EXPECT_THAT(trains_like_one_process<Padded>(accumulating(2)),
              FailsSaying(Says("in w by 1.", "accumulating is what differs")));
  EXPECT_THAT(trains_like_one_process<Padded>(accumulating(4, /*ranks=*/1)),
              FailsSaying(Says("1 rank differs", "in w by 1.")));
  EXPECT_THAT(trains_like_one_process<Padded>({.ranks = 4}),
              FailsSaying(Says("update is 2 times", "real tokens")));
}

TEST(TrainsLikeOneProcess, NamesABufferThatOneRankFeeds) {
  struct Centering : ToyModel {
    explicit Centering(bool given) : reduces(given) {}
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      const at::Tensor mean = batch["inputs"].mean(0) / (reduces ? job().world_size() : 1);
      if (reduces) job().communicator().all_reduce(mean);
      if (job().global_step() >= 1) center.lerp_(mean, 0.1);
      return loss(batch);
    }
    bool reduces;
    at::Tensor center = register_buffer("center", at::zeros({32}));
  };
  EXPECT_THAT(trains_like_one_process([] { return std::make_shared<Centering>(false); }),
              FailsSaying(Says("After step 2,", "in center by", "fed by one rank only")));
  EXPECT_TRUE(trains_like_one_process([] { return std::make_shared<Centering>(true); }));
}

TEST(TrainsLikeOneProcess, BlamesDropoutWhereThereIsSome) {
  struct Dropping : ToyModel {
    Dropping() : ToyModel(Sequential(nn::Dropout(), nn::Linear(32, 2))) {}
  };
  EXPECT_THAT(trains_like_one_process<Dropping>({.steps = 1}),
              FailsSaying(Says("draws random numbers")));
}

/// A small network, whose loss is right or a sum.
struct Drawn : ToyModel {
  struct Choices {
    int64_t seed = 0;
    bool adam = false;
    bool sums = false;
    double rate = 1e-2;
  };
  static ModuleFactory of(Choices choices) {
    return [=] {
      torch::manual_seed(choices.seed);
      return std::make_shared<Drawn>(choices);
    };
  }

  explicit Drawn(Choices given)
      : ToyModel(Sequential(nn::Linear(32, 16), nn::LayerNorm(nn::LayerNormOptions({16})),
                            nn::ReLU(), nn::Linear(16, 2))),
        choices(given) {}
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return loss(batch) * (choices.sums ? batch.size() : 1);
  }
  Optimizers configure_optimizers() override {
    if (choices.adam) return torch::optim::Adam(parameters(), choices.rate / 10);
    return torch::optim::SGD(parameters(), choices.rate);
  }

  Choices choices;
};

TEST(TrainsLikeOneProcess, SixteenBitsPassByDefaultAndStillShowAWrongUpdate) {
  for (const std::string precision : {"bf16-mixed", "16-mixed"}) {
    EXPECT_TRUE(trains_like_one_process<ToyModel>(in_precision(precision))) << precision;
    for (int64_t seed = 0; seed < 6; ++seed) {
      EquivalenceOptions options = in_precision(precision);
      options.ranks = 2 + static_cast<int>(seed % 3);
      const double rate = seed % 4 < 2 ? 1e-2 : 1e-3;
      EXPECT_TRUE(trains_like_one_process(Drawn::of({seed, seed % 2 == 1, false, rate}), options))
          << precision << ", seed " << seed;
      if (seed % 2 == 1) continue;
      EXPECT_THAT(trains_like_one_process(Drawn::of({seed, false, true, rate}), options),
                  FailsSaying(Says("1/world size")))
          << precision << ", seed " << seed;
    }
  }
}

TEST(TrainsLikeOneProcess, AGivenToleranceHoldsInAnyPrecision) {
  EquivalenceOptions options = in_precision("bf16-mixed");
  options.rtol = 1e-4;
  EXPECT_FALSE(trains_like_one_process<ToyModel>(options));
  options.atol = 1;
  EXPECT_TRUE(trains_like_one_process<ToyModel>(options));
}

TEST(TrainsLikeOneProcess, ShowsAJobThatFailsAndRefusesNoRanks) {
  EXPECT_THAT(trains_like_one_process<Module>(), FailsSaying(Says("did not complete")));
  EXPECT_THAT([] { return bool(trains_like_one_process<ToyModel>({.ranks = 0})); },
              Refuses("ranks is 0"));
}

TEST(ResumesExactly, HoldsForAModuleWithBuffers) {
  EXPECT_TRUE(resumes_exactly<Normalized>({.steps = 7}));
}

TEST(ResumesExactly, NamesTheFirstStepAfterWhichStateIsLost) {
  struct Forgetful : ToyModel {
    at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
      if (job().global_step() == 2) scale = 0.5;
      return loss(batch) * scale;
    }
    double scale = 1;
  };
  EXPECT_THAT(resumes_exactly<Forgetful>(),
              FailsSaying(Says("resumed from step 3", "net.0.weight", "on_save_checkpoint")));
}

}  // namespace
}  // namespace lockstep::test
