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
