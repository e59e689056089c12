#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  return DiskFileSystem().list(folder);
}

/// Two steps in an epoch, after which val_loss is the next of `losses`.
Trainer fit_with_losses(TrainerOptions options, const std::vector<double>& losses,
                        const LogOptions& how = {}, const std::filesystem::path& resume = {}) {
  Scripted model;
  model.validate = [&](const Batch& /*batch*/, int64_t /*index*/) {
    model.log("val_loss", losses.at(model.job().current_epoch()), how);
  };
  options.max_epochs = losses.size();
  options.limit_train_batches = 2;
  Trainer trainer(quiet(options));
  trainer.fit(model, {.val_dataloaders = random_loader(4), .ckpt_path = resume});
  return trainer;
}

TEST(ModelCheckpoint, KeepsTheBestAndTheLastInTheGivenFolder) {
  const ScratchFolder folder;
  const auto saver = std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{
      .dirpath = folder.path(), .monitor = "val_loss", .save_top_k = 2, .save_last = true});
  fit_with_losses({.callbacks = {saver}}, {NAN, 0.5, 0.2, 0.9, 0.3, 0.3});
  EXPECT_THAT(names_in(folder.path()),
              ElementsAre("epoch=2-step=6.ckpt", "epoch=4-step=10.ckpt", "last.ckpt"));
  EXPECT_EQ(saver->best_model_path(), folder.path() / "epoch=2-step=6.ckpt");
  EXPECT_EQ(saver->best_model_score(), 0.2);
}

TEST(ModelCheckpoint, SavesEverySoManyStepsAndOverwritesNoEarlierRun) {
  const ScratchFolder folder;
  for (const int64_t keep : {-1, 1}) {
    fit_with_losses({.callbacks = {std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{
                         .dirpath = folder.path(), .save_top_k = keep, .every_n_train_steps = 3})}},
                    {1, 1, 1, 1});
  }
  EXPECT_THAT(names_in(folder.path()),
              ElementsAre("epoch=1-step=3.ckpt", "epoch=2-step=6-v1.ckpt", "epoch=2-step=6.ckpt"));
}

TEST(ModelCheckpoint, RankZeroDecidesWhenRanksDisagree) {
  const Report report = run({.gpus_per_node = 2}, [] {
    const auto saver =
        std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.monitor = "val_loss"});
    const bool first = Trainer({.strategy = "ddp"}).is_global_zero();
    fit_with_losses({.strategy = "ddp", .callbacks = {saver}}, {0.5, first ? 0.4 : 0.6},
                    {.rank_zero_only = true});
    EXPECT_EQ(saver->best_model_score(), 0.4);
    EXPECT_EQ(saver->best_model_path(), "checkpoints/epoch=1-step=4.ckpt");
  });
  EXPECT_THAT(report,
              AllOf(Completed(), HasFinding("monitor_differs", Says("val_loss", "0.4", "0.6"))));
}

TEST(ModelCheckpoint, TestCanLoadTheBest) {
  const ScratchFolder folder;
  Trainer trainer =
      fit_with_losses({.callbacks = {std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{
                           .dirpath = folder.path(), .monitor = "val_loss", .mode = Mode::kMax})}},
                      {1, 3, 2});
  ToyModel best;
  ToyModel loaded;
  trainer.test(best, {}, "best");
  load_from_checkpoint(loaded, folder.path() / "epoch=1-step=4.ckpt");
  EXPECT_TRUE(flat(best.parameters()).equal(flat(loaded.parameters())));
}

TEST(EarlyStopping, StopsWhenPatienceRunsOutOrTheValueIsNotFinite) {
  const auto epochs = [](EarlyStoppingOptions options, const std::vector<double>& losses) {
    return fit_with_losses({.callbacks = {std::make_shared<EarlyStopping>(std::move(options))}},
                           losses)
        .current_epoch();
  };
  EXPECT_EQ(epochs({.patience = 2}, {5, 6, 4, 4, 7, 1, 1}), 5);
  EXPECT_EQ(epochs({.min_delta = 0.5, .patience = 1}, {5, 4, 3.6, 1}), 3);
  EXPECT_EQ(epochs({.patience = 0, .mode = Mode::kMax}, {1, 2, 3, 2, 9}), 4);
  EXPECT_EQ(epochs({}, {1, NAN, 0, 0}), 2);
  EXPECT_THAT([&] { epochs({.monitor = "typo"}, {1, 1}); }, Refuses("typo", "val_loss"));
}

TEST(EarlyStopping, CountsOnAfterResuming) {
  const ScratchFolder folder;
  const auto epochs = [&](const std::vector<double>& losses) {
    return fit_with_losses({.callbacks = {std::make_shared<EarlyStopping>(),
                                          std::make_shared<ModelCheckpoint>()},
                            .default_root_dir = folder.path()},
                           losses, {}, "last")
        .current_epoch();
  };
  EXPECT_EQ(epochs({1, 2, 2}), 3);
  EXPECT_EQ(epochs({1, 2, 2, 2, 2, 2}), 4);
  EXPECT_EQ(epochs({1, 2, 2, 2, 2, 2}), 4);
}

TEST(LearningRateMonitor, LogsTheRateOfEachOptimizer) {
  Scripted model;
  model.configure = [&] {
    const auto sgd = std::make_shared<torch::optim::SGD>(model.parameters(), 0.5);
    return Optimizers(sgd, std::make_shared<StepLR>(sgd, StepLROptions{.gamma = 0.5}))
        .add(std::make_shared<torch::optim::SGD>(model.parameters(), 0.01));
  };
  Trainer trainer(quiet({.max_epochs = 3, .callbacks = {std::make_shared<LearningRateMonitor>()}}));
  trainer.fit(model, random_loader(2));
  EXPECT_THAT(trainer.callback_metrics(),
              IsSupersetOf({Pair("lr-SGD", 0.125), Pair("lr-SGD-1", 0.01)}));
}

LOCKSTEP_GPU_TEST(GpuMemoryProfile, LogsEachGpuOrTheExtremes, /*gpus=*/4) {
  LOCKSTEP_SKIP_UNLESS({.separate_gpus = 4});
  const auto profile = [](GpuMemoryMode mode) {
    const Report report = run({.gpus_per_node = 4}, [&] {
      ToyModel model;
      at::Tensor held;
      const auto hold = callback({.on_train_start = [&](Job& job) {
        if (job.global_rank() == 1) held = at::empty({1 << 18}, job.device());
      }});
      Trainer(quiet({.devices = {1, 3},
                     .strategy = "ddp",
                     .max_steps = 1,
                     .callbacks = {hold, std::make_shared<GpuMemoryProfile>(
                                             GpuMemoryProfileOptions{mode})}}))
          .fit(model);
    });
    EXPECT_THAT(report.ranks, ElementsAre(UsedOnlyGpu(1), UsedOnlyGpu(3)));
    return report.metrics;
  };
  const LoggedValues all = profile(GpuMemoryMode::kAll);
  EXPECT_GE(all.at("gpu_1_allocated_bytes"), 66 * 4);
  EXPECT_EQ(all.at("gpu_3_allocated_bytes") - all.at("gpu_1_allocated_bytes"), 1 << 20);
  EXPECT_THAT(profile(GpuMemoryMode::kMinMax),
              IsSupersetOf({Pair("min_gpu_allocated_bytes", all.at("gpu_1_allocated_bytes")),
                            Pair("max_gpu_allocated_bytes", all.at("gpu_3_allocated_bytes"))}));
}

std::string output_of(bool bar, bool summary, bool terminal = false) {
  struct Screen : ForwardingHost {
    bool prints_to_terminal() const override { return true; }
  };
  const Report report = run({}, [&] {
    Screen screen;
    const ScopedHost scope(terminal ? screen : current_host());
    Scripted model(Sequential(nn::Linear(32, 2), nn::ReLU()));
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      current_host().sleep_for(20s);
      model.log("answer", 42, {.prog_bar = true});
      return model.loss(batch);
    };
    Trainer({.devices = 2,
             .strategy = "ddp",
             .max_epochs = 1,
             .enable_progress_bar = bar,
             .enable_model_summary = summary})
        .fit(model, random_loader(20));
  });
  EXPECT_EQ(report.rank(1).output, "");
  return report.rank(0).output;
}

TEST(ProgressBar, PrintsPlainLinesWithRateAndTimeLeft) {
  EXPECT_EQ(output_of(/*bar=*/true, /*summary=*/false),
            "Epoch 0  2/5  20.0 s/batch  1:00 left  answer=42\n"
            "Epoch 0  4/5  20.0 s/batch  0:20 left  answer=42\n"
            "Epoch 0  5/5  20.0 s/batch  in 1:40  answer=42\n");
}

TEST(ProgressBar, RedrawsOneLineOnATerminal) {
  const std::string output = output_of(/*bar=*/true, /*summary=*/false, /*terminal=*/true);
  EXPECT_THAT(output, Says("\r", "[########............]  2/5"));
  EXPECT_EQ(std::ranges::count(output, '\n'), 1);
}

TEST(ModelSummary, CountsParametersAndCanBeTurnedOff) {
  EXPECT_THAT(output_of(/*bar=*/false, /*summary=*/true),
              Says("net   Sequential", "66 parameters"));
  EXPECT_EQ(output_of(/*bar=*/false, /*summary=*/false), "");
}

TEST(CsvLogger, NumbersItsVersionsAndContinuesAGivenOne) {
  const ScratchFolder folder;
  const auto fit = [&](std::optional<int64_t> version, const std::string& key) {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t index) {
      model.log(key, static_cast<double>(index) / 4);
      return model.loss(batch);
    };
    const auto logger = std::make_shared<CsvLogger>(
        CsvLoggerOptions{.save_dir = folder.path(), .version = version});
    Trainer trainer({.max_steps = 4, .logger = logger, .log_every_n_steps = 2});
    trainer.fit(model);
    EXPECT_EQ(trainer.checkpoint_callback()->dirpath(), trainer.log_dir() / "checkpoints");
    return logger->version();
  };
  EXPECT_EQ(fit({}, "a"), 0);
  EXPECT_EQ(fit({}, "a"), 1);
  EXPECT_EQ(fit(0, "=b,\"c\""), 0);
  EXPECT_EQ(fit(0, "=b,\"c\""), 0);
  EXPECT_EQ(fit({}, "a"), 2);
  EXPECT_EQ(DiskFileSystem(folder.path()).read("lockstep_logs/version_0/metrics.csv"),
            "epoch,step,a,\"'=b,\"\"c\"\"\"\n0,2,0.25,\n0,4,0.75,\n0,2,,0.25\n0,4,,0.75\n0,2,,0."
            "25\n0,4,,0.75\n");
}

TEST(CsvLogger, ContinuesAFileThatASpreadsheetSaved) {
  const ScratchFolder folder;
  DiskFileSystem disk(folder.path() / "lockstep_logs/version_0");
  CsvLogger logger({.version = 0});
  logger.open(folder.path());
  disk.write("metrics.csv", "\xEF\xBB\xBF\"epoch\",step,a\r\n0,1,2");
  logger.log_metrics({{"a", 5}}, 3, 4);
  EXPECT_EQ(disk.read("metrics.csv"), "epoch,step,a\n0,1,2\n3,4,5\n");

  logger.open(folder.path());
  disk.write("metrics.csv", "epoch;step;a\n0;1;2,5\n");
  EXPECT_THAT([&] { logger.log_metrics({{"a", 5}}, 3, 4); },
              Refuses<IoError>("metrics.csv", "comma-separated"));
  EXPECT_EQ(disk.read("metrics.csv"), "epoch;step;a\n0;1;2,5\n");
}

TEST(SeveralLoggers, ShareAVersionUnderOneNameAndAllGetEachValueAlsoFromSpawnedWorkers) {
  for (const char* strategy : {"ddp", "ddp_spawn"}) {
    const ScratchFolder folder;
    const Report report = run({.working_directory = folder.path()}, [&] {
      ToyModel model;
      Trainer trainer(
          quiet({.devices = 2,
                 .strategy = strategy,
                 .max_epochs = 1,
                 .logger = {std::make_shared<TensorBoardLogger>(), std::make_shared<CsvLogger>(),
                            std::make_shared<CsvLogger>(CsvLoggerOptions{.name = "b"})}}));
      trainer.fit(model);
      trainer.test(model);
      EXPECT_EQ(trainer.log_dir(), "lockstep_logs/version_0");
    });
    ASSERT_THAT(report, Completed());
    DiskFileSystem disk(folder.path());
    EXPECT_THAT(disk.list("lockstep_logs"), ElementsAre("version_0"));
    const std::string table = disk.read("lockstep_logs/version_0/metrics.csv");
    EXPECT_THAT(table, Says("train_loss", "test_loss"));
    EXPECT_EQ(disk.read("b/version_0/metrics.csv"), table);
    std::string events;
    for (const std::string& name : disk.list("lockstep_logs/version_0")) {
      if (name.starts_with("events.out.tfevents."))
        events += disk.read("lockstep_logs/version_0/" + name);
    }
    EXPECT_THAT(events, Says("train_loss", "test_loss"));
  }
}

TEST(ThroughputMonitor, CountsAllRanksAndNeitherTheFirstStepNorValidation) {
  const Report report = run({.mode = RunMode::kSim, .gpus_per_node = 2}, [] {
    Scripted model;
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      current_host().sleep_for(model.job().global_step() == 0 ? 10s : 250ms);
      return model.loss(batch);
    };
    model.validate = [](const Batch& /*batch*/, int64_t /*index*/) {
      current_host().sleep_for(7s);
    };
    const auto monitor = std::make_shared<ThroughputMonitor>(ThroughputMonitorOptions{
        .tokens_in = [](const Batch& batch) { return batch["inputs"].numel(); },
        .flops_per_step = 300,
        .peak_flops = 1000});
    Trainer(quiet({.strategy = "ddp",
                   .max_steps = 5,
                   .val_check_interval = 4,
                   .accumulate_grad_batches = 2,
                   .callbacks = {monitor}}))
        .fit(model, random_loader(96, {.batch_size = 3}), random_loader(4));
  });
  ASSERT_THAT(report, Completed());
  // A step takes half a second, and has 2 batches of 3 samples of 32 tokens on each of 2 ranks.
  EXPECT_THAT(report.metrics, IsSupersetOf({Pair("samples_per_second", DoubleNear(24, 0.01)),
                                            Pair("tokens_per_second", DoubleNear(768, 0.3)),
                                            Pair("mfu", DoubleNear(0.3, 1e-4))}));
  EXPECT_THAT([] { ThroughputMonitor({.peak_flops = 1}); }, Refuses("flops_per_step"));
}

}  // namespace
}  // namespace lockstep::test
