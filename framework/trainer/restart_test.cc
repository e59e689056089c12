// A job that is started again: which checkpoint each fit takes, and what it gets back.

#include <csignal>

#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/awkward_parts.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

/// Its one weight falls by 1 in each step.
struct Falling : Scripted {
  explicit Falling(double start)
      : Scripted(Sequential()), weight(register_parameter("weight", torch::full({1}, start))) {
    train = [this](const Batch&, int64_t) { return weight.sum(); };
    configure = [this] { return Optimizers(torch::optim::SGD(parameters(), 1)); };
  }
  at::Tensor weight;
};

TrainerOptions with_default_folders(TrainerOptions options) {
  options.enable_progress_bar = options.enable_model_summary = false;
  return options;
}

/// In attempt i of the job, `actions[i]` happens to rank 0 at the start of that fit's step.
struct Mishap {
  int fit;
  int64_t step;
  int signal;
};

CallbackPtr strike(const std::vector<Mishap>& mishaps, int fit) {
  return callback({.on_train_batch_start = [&mishaps, fit](Job& job) {
    if (restart_count() >= std::ssize(mishaps) || !job.is_global_zero()) return;
    const Mishap& mishap = mishaps[restart_count()];
    if (mishap.fit != fit || mishap.step != job.global_step()) return;
    if (mishap.signal == 0) throw Error("The node failed.");
    raise_signal(mishap.signal);
  }});
}

TEST(SeveralFits, EachResumesItsOwnWhereverTheProgramIsStopped) {
  const std::vector<std::vector<Mishap>> histories{{{0, 2, SIGUSR1}},
                                                   {{1, 2, SIGUSR1}},
                                                   {{0, 2, SIGUSR1}, {1, 2, SIGUSR1}},
                                                   {{0, 0, SIGUSR1}, {1, 7, 0}},
                                                   {{2, 0, SIGUSR1}, {2, 7, 0}, {0, 3, SIGTERM}}};
  for (const char* strategy : {"ddp", "ddp_spawn"}) {
    for (const std::vector<Mishap>& mishaps : histories) {
      const Report report = run({.gpus_per_node = 2, .restarts = 3}, [&] {
        for (const int fit : {0, 1, 2}) {
          Falling model(100.0 * fit);
          Trainer(with_default_folders({.strategy = strategy,
                                        .max_steps = 4 + 3 * fit + 1,
                                        .callbacks = {strike(mishaps, fit)}}))
              .fit(model, random_loader(8));
          EXPECT_EQ(model.weight.item<double>(), 100 * fit - (5 + 3 * fit));
        }
      });
      EXPECT_THAT(report, AllOf(Completed(), Field(&Report::restarts, mishaps.size())));
      EXPECT_THAT(report.findings, IsEmpty());
    }
  }
}

TEST(SeveralFits, AProgramThatLeavesOutWhatItHadFinishedStillResumes) {
  const std::vector<Mishap> mishaps{{0, 5, SIGUSR1}, {1, 1, SIGUSR1}, {1, 3, SIGUSR1}};
  for (const char* ckpt_path : {"", "last"}) {
    const Report report = run({.restarts = 3}, [&] {
      for (int fit = restart_count() < 2 ? 0 : 1; fit < 2; ++fit) {
        Falling model(100.0 * fit);
        Trainer(quiet({.max_steps = 8, .callbacks = {strike(mishaps, fit)}}))
            .fit(model, {.ckpt_path = ckpt_path});
        EXPECT_EQ(model.weight.item<double>(), 100 * fit - 8);
      }
    });
    EXPECT_THAT(report, Completed());
    EXPECT_THAT(report.rank(0).output, HasSubstr("hpc_ckpt_4-fit=1.ckpt at step 4"));
  }
}

TEST(SeveralFits, OneThatIsTakenForAFitThatWasLeftOutIsTold) {
  const std::vector<Mishap> mishaps{{0, 5, SIGUSR1}, {1, 1, 0}};
  const Report report = run({.restarts = 2}, [&] {
    for (int fit = restart_count() < 2 ? 0 : 1; fit < 2; ++fit) {
      seed_everything(fit);
      ToyModel model;
      Trainer(quiet({.max_steps = 8, .callbacks = {strike(mishaps, fit)}})).fit(model);
    }
  });
  EXPECT_THAT(report,
              HasFinding("resumed_another_fit", Says("hpc_ckpt_6", "other initial weights")));
}

TEST(SeveralFits, ASnapshotThatIsSavedBetweenThemIsForTheNextOneAlone) {
  const ScratchFolder folder;
  const auto fit = [&](double start, int64_t steps, bool save) {
    Falling model(start);
    Trainer trainer(with_default_folders({.max_steps = steps, .default_root_dir = folder.path()}));
    trainer.fit(model);
    if (save) trainer.save_hpc_snapshot();
    return model.weight.item<double>();
  };
  EXPECT_EQ(fit(10, 2, /*save=*/true), 8);
  EXPECT_EQ(fit(100, 3, /*save=*/false), 7);
  EXPECT_EQ(fit(1000, 4, /*save=*/false), 996);
}

TEST(SeveralFits, OneThatTakesAnothersLastCheckpointOrHasNothingLeftIsTold) {
  const Report last = run({}, [] {
    for (const int64_t steps : {2, 4}) {
      Falling model(0);
      Trainer(with_default_folders({.max_steps = steps})).fit(model, {.ckpt_path = "last"});
    }
  });
  EXPECT_THAT(last, HasFinding("resumed_another_fit", Says("step=2.ckpt", "default_root_dir")));
  const Report reused = run({}, [] {
    Trainer trainer(quiet({.max_steps = 2}));
    for (const double start : {0, 1}) {
      Falling model(start);
      trainer.fit(model);
    }
  });
  EXPECT_THAT(reused, HasFinding("nothing_to_fit", HasSubstr("another Trainer")));
}

TEST(ARequeuedJob, GoesOnFromWhatItSavedLastAndNotFromAnOlderRun) {
  for (const char* ckpt_path : {"", "hpc", "start.ckpt"}) {
    const ScratchFolder folder;
    const Report older = run({.working_directory = folder.path()}, [] {
      Falling model(0);
      Trainer first(quiet({.max_steps = 0}));
      first.fit(model);
      first.save_checkpoint("start.ckpt");
    });
    ASSERT_THAT(older, Completed());
    const std::vector<Mishap> mishaps{{0, 2, SIGUSR1}, {0, 11, 0}, {0, 10, 0}};
    const auto until = [&](int64_t steps, int fit) {
      return run({.restarts = 3, .working_directory = folder.path()}, [&] {
        Falling model(0);
        Trainer(with_default_folders({.max_steps = steps, .callbacks = {strike(mishaps, fit)}}))
            .fit(model, {random_loader(10), {}, ckpt_path});
      });
    };
    ASSERT_THAT(until(40, /*fit=*/-1), Completed());
    const Report report = until(12, /*fit=*/0);
    EXPECT_THAT(report, AllOf(Completed(), Field(&Report::restarts, 3)));
    EXPECT_THAT(report.rank(0).output, HasSubstr("version_2/checkpoints/epoch=1-step=10.ckpt"));
  }
}

TEST(ACancelledJob, SavesAndDoesNotAskForARequeue) {
  const std::vector<Mishap> mishaps{{0, 1, SIGTERM}};
  const Report report = run({.launcher = SlurmLauncher{"--ntasks-per-node=2"}}, [&] {
    Falling model(0);
    Trainer(quiet({.strategy = "ddp", .callbacks = {strike(mishaps, 0)}})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kPreempted, Says("SIGTERM", "hpc_ckpt_2.ckpt")));
  EXPECT_THAT(report.commands, IsEmpty());
}

TEST(AStopThatWaitsForMinEpochs, SurvivesAPreemptionOrAKill) {
  for (const int signal : {SIGUSR1, 0}) {
    const std::vector<Mishap> mishaps{{0, 5, signal}};
    const Report report = run({.gpus_per_node = 2, .restarts = 1}, [&] {
      Falling model(0);
      const auto stop = callback({.on_train_batch_start = [](Job& job) {
        if (job.global_step() == 1 && job.global_rank() == 1) job.request_stop();
      }});
      Trainer(with_default_folders({.strategy = "ddp",
                                    .max_epochs = 9,
                                    .min_epochs = 4,
                                    .callbacks = {stop, strike(mishaps, 0)}}))
          .fit(model, {random_loader(8), {}, "last"});
    });
    EXPECT_THAT(report, AllOf(Completed(), Field(&Report::restarts, 1)));
    EXPECT_EQ(report.rank(0).steps, 4 * 2);
  }
}

TEST(AResumedJob, StillRefusesWhatJoiningRanksRulesOut) {
  const std::vector<Mishap> mishaps{{0, 1, SIGUSR1}};
  const Report report = run({.gpus_per_node = 2, .restarts = 1}, [&] {
    Falling model(0);
    model.train = [&](const Batch&, int64_t) {
      model.log("one", 1, {.sync_dist = restart_count() > 0});
      return model.weight.sum();
    };
    Trainer(quiet({.strategy = StrategyOptions{.name = "ddp", .join_uneven_inputs = true},
                   .max_steps = 4,
                   .callbacks = {strike(mishaps, 0)}}))
        .fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, Says("sync_dist", "join_uneven_inputs")));
}

TEST(ACheckpointAmidAnAccumulation, ResumesExactlyAndCountsEachBatchOnce) {
  const auto fit = [](const char* strategy, HookFunctions::Function HookFunctions::* hook) {
    return run({.gpus_per_node = 2, .restarts = 1}, [&] {
      seed_everything(0);
      Scripted model(
          Sequential(nn::Linear(32, 4), nn::Dropout(), nn::BatchNorm1d(4), nn::Linear(4, 2)));
      const auto samples = model.register_module("samples", std::make_shared<metrics::Sum>());
      model.train = [&](const Batch& batch, int64_t index) {
        model.log("batches", 1, {.on_step = false, .reduce_fx = LogReduction::kSum});
        samples->update(batch.size());
        model.log("samples", *samples);
        return model.ToyModel::training_step(batch, index);
      };
      HookFunctions functions;
      if (hook != nullptr && restart_count() == 0) {
        functions.*hook = [](Job& job) {
          if (job.progress().batch != 4) return;
          job.save_checkpoint("amid.ckpt");
          throw Error("The node failed.");
        };
      }
      Trainer(quiet({.strategy = strategy,
                     .max_epochs = 1,
                     .accumulate_grad_batches = 3,
                     .callbacks = {callback(functions)}}))
          .fit(model,
               {random_loader(36, {.batch_size = 3}), {}, restart_count() > 0 ? "amid.ckpt" : ""});
    });
  };
  for (const char* strategy : {"ddp", "pipeline"}) {
    const Report whole = fit(strategy, nullptr);
    EXPECT_THAT(whole.metrics, IsSupersetOf({Pair("batches", 12), Pair("samples", 36)}));
    for (const auto hook : {&HookFunctions::on_train_batch_start, &HookFunctions::on_after_backward,
                            &HookFunctions::on_train_batch_end}) {
      const Report resumed = fit(strategy, hook);
      ASSERT_THAT(resumed, AllOf(Completed(), Field(&Report::restarts, 1)));
      EXPECT_EQ(resumed.metrics, whole.metrics);
      EXPECT_TRUE(weights_of(resumed).equal(weights_of(whole)));
    }
  }
}

TEST(ACheckpointAmidAnAccumulation, AfterAFailureResumesFromTheStartOfThatStep) {
  const ScratchFolder folder;
  for (const bool fails : {true, false}) {
    Falling model(0);
    model.train = [&](const Batch&, int64_t index) {
      model.log("batches", 1, {.on_step = false, .reduce_fx = LogReduction::kSum});
      if (fails && index == 5) throw Error("Out of luck.");
      return model.weight.sum();
    };
    Trainer trainer(
        quiet({.max_epochs = 1, .accumulate_grad_batches = 4, .default_root_dir = folder.path()}));
    if (fails) {
      EXPECT_THROW(trainer.fit(model, random_loader(16)), Error);
      trainer.save_hpc_snapshot();
      continue;
    }
    trainer.fit(model, random_loader(16));
    EXPECT_EQ(model.weight.item<double>(), -2);
    EXPECT_EQ(trainer.callback_metrics().at("batches"), 8);
  }
}

TEST(MetricStatesThatCountRanks, ResumeOnFewerWithThoseThatAreGone) {
  struct PerRank : MetricOf<PerRank> {
    PerRank() {
      add_state("mean", torch::zeros({}), Reduce::kMean);
      add_state("each", torch::zeros({}), Reduce::kNone);
    }
    void accumulate(const MetricInputs& inputs) override {
      for (const char* name : {"mean", "each"}) mutable_state(name) += inputs.take<1>()[0].sum();
    }
    at::Tensor evaluate() const override {
      return at::cat({state("mean").view({1}), state("each")});
    }
  };
  const ScratchFolder folder;
  std::vector<at::Tensor> epochs;
  for (const auto& [devices, steps] : {std::pair{4, 1}, {2, 2}, {1, 12}}) {
    const Report report = run({.mode = RunMode::kSim, .working_directory = folder.path()}, [&] {
      Falling model(0);
      const auto metric = model.register_module("metric", std::make_shared<PerRank>());
      model.train = [&](const Batch& batch, int64_t) {
        metric->update(batch["x"]);
        return model.weight.sum();
      };
      const auto read = callback({.on_train_epoch_end = [&](Job& job) {
        if (!job.progress().data_finished) return;
        epochs.push_back(metric->compute());
        metric->reset();
      }});
      Trainer trainer(
          quiet({.devices = devices, .strategy = "ddp", .max_steps = steps, .callbacks = {read}}));
      trainer.fit(model, DataLoader(Batch{{"x", at::arange(1.0, 9.0)}}));
      trainer.save_hpc_snapshot();
    });
    ASSERT_THAT(report, Completed());
  }
  ASSERT_THAT(epochs, SizeIs(2));
  EXPECT_TRUE(epochs[0].equal(at::tensor({36.F / 4, 1.F + 5 + 7 + 8, 2.F + 6, 3.F, 4.F})))
      << epochs[0];
  EXPECT_TRUE(epochs[1].equal(at::tensor({36.F, 36.F}))) << epochs[1];
}

Report resumed_with(const std::function<Optimizers(Module&)>& configure, int64_t stop) {
  const std::vector<Mishap> mishaps{{0, stop, SIGUSR1}};
  return run({.gpus_per_node = 2, .restarts = 1}, [&] {
    seed_everything(0);
    Scripted model;
    model.configure = [&] { return configure(model); };
    Trainer(quiet({.strategy = "ddp", .max_steps = 4, .callbacks = {strike(mishaps, 0)}}))
        .fit(model);
  });
}

TEST(ADerivedOptimizer, GetsBackWhatItSavesAndIsToldIfItSavesNothing) {
  const auto lamb = [](Module& model) { return Optimizers(Lamb(model.parameters(), 0.1)); };
  const Report resumed = resumed_with(lamb, 1);
  EXPECT_THAT(resumed, AllOf(Field(&Report::restarts, 1), Field(&Report::findings, IsEmpty())));
  EXPECT_TRUE(weights_of(resumed).equal(weights_of(resumed_with(lamb, -1))));

  struct Forgetful : torch::optim::Adam {
    using Adam::Adam;
    at::Tensor step(LossClosure /*closure*/) override {
      return ++steps > 1 ? Adam::step() : at::Tensor();
    }
    int steps = 0;
  };
  EXPECT_THAT(
      resumed_with([](Module& model) { return Optimizers(Forgetful(model.parameters())); }, 1),
      HasFinding("optimizer_state_lost", Says("Forgetful", "save and load")));
}

std::string saved_after_one_step(Module& model) {
  const ScratchFolder folder;
  Trainer trainer(quiet({.max_steps = 1}));
  trainer.fit(model);
  trainer.save_checkpoint(folder.path() / "a.ckpt");
  return DiskFileSystem(folder.path()).read("a.ckpt");
}

TEST(ACheckpointThatListsAParameterTwice, Resumes) {
  const auto make = [](Scripted& model) {
    model.register_module("again", model.net().children()[0]);
    model.configure = [&] { return Optimizers(torch::optim::Adam(model.parameters())); };
  };
  Scripted model;
  make(model);
  State checkpoint(from_bytes(saved_after_one_step(model)));
  torch::optim::Adam with_repeats(model.parameters());
  model.loss(random_data()).backward();
  with_repeats.step();
  checkpoint.set("optimizer_states",
                 std::vector{lockstep::internal::optimizer_state(with_repeats)});
  const ScratchFolder folder;
  DiskFileSystem(folder.path()).write("a.ckpt", to_bytes(checkpoint.value()));

  Trainer trainer(quiet({.max_steps = 1}));
  trainer.fit(model, {.ckpt_path = folder.path() / "a.ckpt"});
  for (const at::Tensor& each : model.parameters()) {
    const auto average = [&](const torch::optim::Optimizer& adam) {
      return dynamic_cast<torch::optim::AdamParamState&>(
                 *adam.state().at(each.unsafeGetTensorImpl()))
          .exp_avg();
    };
    EXPECT_TRUE(average(*trainer.optimizers().optimizers()[0]).equal(average(with_repeats)));
  }
}

TEST(AFlippedBit, IsRefusedOrChangesNothingWhereverItIs) {
  State state;
  state.set("weight", at::arange(40.0));
  state.set("step", int64_t{7});
  const std::string good = to_bytes(state.value());
  size_t refused = 0;
  for (size_t i = 0; i < good.size(); ++i) {
    std::string bad = good;
    bad[i] = static_cast<char>(bad[i] ^ (1 << i % 8));
    try {
      EXPECT_EQ(to_bytes(from_bytes(bad)), good) << "byte " << i;
    } catch (const CheckpointError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 40 * sizeof(float));
}

TEST(AFlippedBit, InACheckpointsWeightsIsNamed) {
  ToyModel model;
  std::string bytes = saved_after_one_step(model);
  bytes.at(bytes.find(
      std::string_view(static_cast<const char*>(model.parameters()[0].data_ptr()), 16))) ^= 1;
  const ScratchFolder folder;
  DiskFileSystem(folder.path()).write("a.ckpt", bytes);
  EXPECT_THAT([&] { load_from_checkpoint(model, folder.path() / "a.ckpt"); },
              Refuses<CheckpointError>("a.ckpt", "damaged", "checksum"));
}

TEST(NodesThatSeeDifferentFiles, AreAllToldSo) {
  struct OwnDisk : ForwardingHost {
    explicit OwnDisk(const std::filesystem::path& root) : disk(root / host_name()) {}
    FileSystem& files() const override { return disk; }
    mutable DiskFileSystem disk;
  };
  const ScratchFolder root;
  DiskFileSystem disk(root.path());
  ToyModel saved;
  const std::string first = saved_after_one_step(saved);
  for (const char* path :
       {"node0/stale.ckpt", "node0/same.ckpt", "node1/same.ckpt", "node0/missing.ckpt"}) {
    write_atomically(disk, path, first);
  }
  write_atomically(disk, "node1/stale.ckpt", saved_after_one_step(saved));
  const Report report = run({.nodes = 2, .launcher = TorchrunLauncher{"--nproc-per-node=1"}}, [&] {
    OwnDisk host(root.path());
    const ScopedHost scope(host);
    ToyModel model;
    Trainer trainer(quiet({.strategy = "ddp", .max_steps = 2}));
    for (const char* name : {"stale.ckpt", "missing.ckpt"}) {
      const auto refused = Refuses<CheckpointError>("different checkpoints", name, "rank 1:");
      EXPECT_THAT([&] { trainer.test(model, {}, name); }, refused);
      EXPECT_THAT([&] { trainer.fit(model, {.ckpt_path = name}); }, refused);
    }
    trainer.fit(model, {.ckpt_path = "same.ckpt"});
  });
  EXPECT_THAT(report, Completed());
}

}  // namespace
}  // namespace lockstep::test
