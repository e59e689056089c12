// What log() gives, and what it costs.

#include "lockstep/mocks/gpu/virtual_gpus.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

TEST(Log, AnEpochsValueIsWeightedByBatchSizeOverAllRanks) {
  const Report report = run({.gpus_per_node = 3}, [] {
    Scripted model;
    model.validate = [&](const Batch& batch, int64_t /*index*/) {
      model.log("mean", batch["x"].mean());
      model.log("sum", batch["x"].sum(), {.reduce_fx = LogReduction::kSum});
      model.log("min", batch["x"].min(), {.reduce_fx = LogReduction::kMin});
      model.log("max", batch["x"].max(), {.reduce_fx = LogReduction::kMax});
    };
    const DataLoader ten(Batch{{"x", at::arange(1, 11, at::kDouble)}}, {.batch_size = 3});
    EXPECT_THAT(Trainer(quiet({.strategy = "ddp"})).validate(model, ten),
                ElementsAre(Pair("max", 10), Pair("mean", 5.5), Pair("min", 1), Pair("sum", 55)));
  });
  EXPECT_THAT(report, Completed());
}

TEST(Log, KeysAreMatchedByNameWhateverEachRankLogged) {
  const Report report = run({}, [] {
    Scripted model;
    model.validate = [&](const Batch& /*batch*/, int64_t /*index*/) {
      const int rank = model.job().global_rank();
      model.log(rank == 0 ? "a" : "z", 7.0 + rank);
      model.log("both", rank);
    };
    EXPECT_THAT(Trainer(quiet({.devices = 2, .strategy = "ddp"})).validate(model, random_loader(4)),
                ElementsAre(Pair("a", 7), Pair("both", 0.5), Pair("z", 8)));
  });
  EXPECT_THAT(report, Completed());
}

TEST(Log, ARunShorterThanTheIntervalWritesItsLastStep) {
  const ScratchFolder folder;
  Scripted model;
  model.train = [&](const Batch& batch, int64_t index) {
    model.log("index", static_cast<double>(index));
    return model.loss(batch);
  };
  Trainer trainer({.max_epochs = 2, .default_root_dir = folder.path()});
  trainer.fit(model, random_loader(6));
  EXPECT_EQ(DiskFileSystem().read(trainer.log_dir() / "metrics.csv"), "epoch,step,index\n1,6,2\n");
}

TEST(Log, AStepsValueIsLocalUnlessSynced) {
  const Report report = run({}, [] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t index) {
      const double value = 10.0 * model.job().global_rank() + static_cast<double>(index);
      model.log("own", value, {.on_step = true, .on_epoch = true});
      model.log("synced", value, {.sync_dist = true});
      return model.loss(batch);
    };
    Trainer trainer(quiet({.devices = 2, .strategy = "ddp", .max_epochs = 1}));
    trainer.fit(model, random_loader(12));
    EXPECT_THAT(trainer.callback_metrics(),
                ElementsAre(Pair("own", 6), Pair("own_epoch", 6),
                            Pair("own_step", 10 * trainer.global_rank() + 2), Pair("synced", 7)));
  });
  EXPECT_THAT(report, Completed());
}

TEST(Log, RankZeroAloneCanReadAnEpochsValueForTheProgressBar) {
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      model.log("rank", model.job().global_rank(),
                {.on_step = false, .prog_bar = true, .sync_dist = true});
      return model.loss(batch);
    };
    const auto reader = callback({.on_train_epoch_end = [](Job& job) {
      if (job.is_global_zero())
        EXPECT_THAT(job.progress_bar_metrics(), ElementsAre(Pair("rank", 0.5)));
      job.communicator().barrier();
    }});
    Trainer trainer(quiet({.strategy = "ddp", .max_epochs = 1, .callbacks = {reader}}));
    trainer.fit(model);
    if (trainer.is_global_zero()) EXPECT_EQ(trainer.progress_bar_metrics().at("rank"), 0.5);
  });
  EXPECT_THAT(report, Completed());
}

TEST(Log, AValueSyncedOnOneRankOnlyIsNamed) {
  const Report report = run({}, [] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      if (model.job().is_global_zero()) model.log("lonely", 1.0, {.sync_dist = true});
      return model.loss(batch);
    };
    Trainer(quiet({.devices = 2, .strategy = "ddp"})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCollectiveMismatch,
                              Says("logged key lonely", "logging_test.cc", "gradients")));
}

TEST(Log, TheSanityCheckLeavesNothing) {
  ToyModel model;
  Trainer trainer(quiet({.max_steps = 1}));
  trainer.fit(model, random_loader(8), random_loader(8));
  EXPECT_THAT(trainer.callback_metrics(), ElementsAre(Key("train_loss")));
}

TEST(Log, AStepNeverMakesTheHostWaitForTheGpu) {
  // Outside a run, so that this process's count is at hand. The mock stands in for the other rank.
  const auto gpus = std::make_shared<GpuProcess>(
      std::make_shared<GpuNode>(GpuNodeOptions{.gpus = 2}), GpuProcessOptions{});
  const ScopedGpuProcess scope(gpus);
  const ScopedGpuCount count(2);
  NiceMock<MockHost> host;
  const ScratchFolder folder;
  Scripted model(Sequential(nn::BatchNorm1d(32), nn::Linear(32, 2)));
  model.train = [&](const Batch& batch, int64_t /*index*/) {
    at::Tensor loss = model.loss(batch);
    model.log("loss", loss,
              {.on_step = true, .on_epoch = true, .prog_bar = true, .sync_dist = true});
    return loss;
  };
  std::vector<int64_t> waits;
  const auto note = callback(
      {.on_train_batch_start = [&](Job&) { waits.push_back(gpus->host_synchronizations()); }});
  Trainer({.strategy = "ddp",
           .max_steps = 10,
           .gradient_clip_val = 1,
           .callbacks = {note, std::make_shared<ProgressBar>(ProgressBarOptions{1h, 1h})},
           .default_root_dir = folder.path()})
      .fit(model);
  ASSERT_THAT(waits, SizeIs(10));
  EXPECT_THAT(waits, Each(waits.front()));
  EXPECT_GT(gpus->host_synchronizations(), waits.front());  // The end of the epoch does wait.
}

TEST(Log, MoreThanOneNumberIsRefused) {
  Scripted model;
  model.validate = [&](const Batch& batch, int64_t) { model.log("rows", batch["targets"]); };
  EXPECT_THAT([&] { Trainer(quiet({})).validate(model, random_loader(2)); },
              Refuses<Error>("rows", "[2, 2]"));
}

TEST(Log, IsRefusedInAHookThatComesTooLate) {
  ToyModel model;
  const HookFunctions::Function log = [&](Job&) { model.log("late", 1.0); };
  for (const HookFunctions& hooks :
       {HookFunctions{.on_validation_end = log}, HookFunctions{.on_train_end = log}}) {
    Trainer trainer(quiet({.max_epochs = 1, .callbacks = {callback(hooks)}}));
    EXPECT_THAT([&] { trainer.fit(model, random_loader(2), random_loader(2)); },
                Refuses("late", "epoch-end hook"));
  }
}

}  // namespace
}  // namespace lockstep::test
