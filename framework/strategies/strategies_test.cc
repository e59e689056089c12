// What is particular to spawning, dp, synced batch norm, ZeRO and the pipeline.

#include <csignal>

#include "lockstep/framework/optim/internal/optimizer_state.h"
#include "lockstep/framework/strategies/internal/mesh/stages.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

TEST(Spawn, TheCallerEndsWithWeightsValuesAndTheBestCheckpoint) {
  const ScratchFolder folder;
  int callers = 0;
  const Report report = run({.gpus_per_node = 2, .working_directory = folder.path()}, [&] {
    Scripted model;  // Not seeded: the workers must take these weights, and not their own.
    const at::Tensor initial = flat(model.parameters());
    model.configure = [&] {
      EXPECT_TRUE(model.parameters()[0].is_cuda());
      return model.ToyModel::configure_optimizers();
    };
    Trainer trainer({.strategy = "ddp_spawn", .max_epochs = 3});
    const double before = trainer.test(model).at("test_loss");
    if (!current_host().replaying()) {
      EXPECT_NEAR(before, model.loss(random_data({.seed = 1})).item<double>(), 1e-5);
    }
    trainer.fit(model, random_loader(64), random_loader(8));
    EXPECT_LT(trainer.test(model, {}, "best").at("test_loss"), before / 4);
    EXPECT_FALSE(flat(model.parameters()).equal(initial));
    EXPECT_EQ(trainer.global_step(), 48);
    EXPECT_THAT(trainer.callback_metrics(), Contains(Key("val_loss")));
    EXPECT_EQ(trainer.checkpoint_callback()->best_model_path(),
              "lockstep_logs/version_0/checkpoints/epoch=2-step=48.ckpt");
    EXPECT_EQ(current_host().gpu_memory(0).peak_bytes, 0);
    ++callers;
  });
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(callers, 1);
  EXPECT_THAT(report.ranks, ElementsAre(UsedOnlyGpu(0), UsedOnlyGpu(1)));
  EXPECT_THAT(DiskFileSystem(folder.path()).list("lockstep_logs"), ElementsAre("version_0"));
}

TEST(Spawn, AWorkersExceptionReachesTheCallerWithItsRank) {
  const auto fail = [](const Action& action, bool handled) {
    const Events events({{.step = 2, .ranks = {1}, .action = action}});
    return run({}, [&] {
      ToyModel model;
      Trainer trainer(
          quiet({.devices = 3, .strategy = "ddp_cpu", .callbacks = {events.callback()}}));
      if (!handled) return trainer.fit(model);
      EXPECT_THAT([&] { trainer.fit(model); }, Refuses<Error>("Rank 1 failed"));
      EXPECT_THAT(trainer.test(model), Contains(Key("test_loss")));
    });
  };
  for (const Action& action : {actions::throw_exception(), actions::kill()}) {
    EXPECT_THAT(fail(action, /*handled=*/true), Completed());
    EXPECT_THAT(fail(action, /*handled=*/false),
                EndedIn(Outcome::kCrashed, Says("rank 1, step 2", "ranks 0, 2  waiting")));
  }
  EXPECT_THAT(fail(actions::barrier(), /*handled=*/false), EndedIn(Outcome::kCollectiveMismatch));
  EXPECT_THAT(fail(actions::signal(SIGUSR1), /*handled=*/false), EndedIn(Outcome::kPreempted));
}

TEST(Spawn, WhatAWorkerReplaysReportsNoFailure) {
  int replays = 0;
  const Report report = run({}, [&] {
    if (current_host().replaying()) ADD_FAILURE() << "replay " << ++replays;
    std::cout << "once\n";
    ToyModel model;
    Trainer(quiet({.devices = 2, .strategy = "ddp_spawn", .max_steps = 1})).fit(model);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(replays, 2);
  EXPECT_EQ(report.rank(0).output + report.rank(1).output, "once\n");
}

TEST(Spawn, AProgramThatTakesAnotherPathIsTold) {
  const Report report = run({}, [] {
    ToyModel model;
    if (!current_host().replaying())
      Trainer(quiet({.devices = 2, .strategy = "ddp_spawn"})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, HasSubstr("before it reached the spawned call")));
}

LOCKSTEP_GPU_TEST(Classifier, LearnsOnTwoGpusWithPartOfItsBatches, /*gpus=*/2) {
  for (const char* strategy : {"ddp", "ddp2", "dp"}) {
    const Report report = run({.gpus_per_node = 2}, [&] {
      seed_everything(0);
      ToyModel model;
      const auto loader = [](uint64_t seed) {
        return DataLoader(random_data({.samples = 800, .classes = true, .seed = seed}),
                          {.batch_size = 15, .shuffle = true});
      };
      Trainer trainer(quiet({.gpus = 2,
                             .strategy = strategy,
                             .max_epochs = 6,
                             .limit_train_batches = 0.4,
                             .limit_val_batches = 0.2}));
      trainer.fit(model, loader(0), loader(1));
      EXPECT_GT(trainer.test(model, loader(2)).at("test_accuracy"), 0.9);
    });
    ASSERT_THAT(report, Completed()) << strategy;
    const bool shared = reason_to_skip({.separate_gpus = 2}).has_value();
    EXPECT_THAT(report.ranks.back().gpus_touched, Contains(shared ? 0 : 1));
  }
}

TEST(Dp, StepValuesAndMetricsCoverTheWholeBatch) {
  struct Summing : ToyModel {
    std::shared_ptr<Module> replicate() const override { return std::make_shared<Summing>(); }
    void test_step(const Batch& batch, int64_t /*index*/) override {
      log("mean", batch["x"].mean(), {.on_step = true, .on_epoch = false});
      EXPECT_EQ(sum->forward(batch["x"]).item<double>(), batch["x"].sum().item<double>());
      log("sum", *sum);
    }
    std::shared_ptr<metrics::Sum> sum = register_module("sum", std::make_shared<metrics::Sum>());
  };
  const Report report = run({.gpus_per_node = 3}, [] {
    Summing model;
    Trainer(quiet({.strategy = "dp"}))
        .test(model, DataLoader(Batch{{"x", at::arange(8.0)}}, {.batch_size = 8}));
  });
  EXPECT_THAT(report.metrics, ElementsAre(Pair("mean", 3.5), Pair("sum", 28))) << report;
}

TEST(Dp, AModuleThatCannotReplicateItselfIsRefused) {
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    Trainer(quiet({.strategy = "dp"})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, HasSubstr("does not override replicate")));
}

TEST(Ddp2, TakesALauncherThatStartsATaskPerGpu) {
  const Report report =
      run({.nodes = 2,
           .gpus_per_node = 2,
           .launcher = SlurmLauncher{"--nodes=2 --ntasks-per-node=2 --gres=gpu:2"}},
          [] {
            ToyModel model;
            Trainer(quiet({.strategy = "ddp2", .max_steps = 2})).fit(model);
          });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(report.ranks,
              ElementsAre(UsedOnlyGpu(0), UsedOnlyGpu(1), UsedOnlyGpu(0), UsedOnlyGpu(1)));
}

TEST(SyncBatchNorm, TakesEffectForFittingOnly) {
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    nn::BatchNorm1d norm =
        model.register_module("norm", nn::BatchNorm1d(nn::BatchNormOptions(1).affine(false)));
    const auto first_output = [&] {
      norm->train();
      const at::Tensor x = at::tensor({0.0F, 2.0F}).view({2, 1}).to(model.job().device());
      return norm(x + 10 * model.job().global_rank())[0][0];
    };
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      const at::Tensor output = first_output();
      EXPECT_NEAR(output.item<double>(), (model.job().is_global_zero() ? -6 : 4) / std::sqrt(26),
                  1e-5);
      return model.loss(batch) + output;
    };
    model.validate = [&](const Batch&, int64_t) {
      EXPECT_NEAR(first_output().item<double>(), -1, 1e-4);
    };
    Trainer trainer(quiet({.strategy = "ddp", .max_steps = 1, .sync_batchnorm = true}));
    trainer.fit(model, random_loader(4), random_loader(4));
    trainer.validate(model, random_loader(4));
  });
  EXPECT_THAT(report, Completed());
}

TEST(SyncBatchNorm, MatchesOneProcessOnUnevenBatchesAndLeavesInstanceNormAlone) {
  const std::vector<int64_t> sizes{3, 0, 1, 4};
  const at::Tensor all = at::randn({8, 3, 2, 2}, at::kDouble) * 3 + 5;
  const at::Tensor pull = at::randn_like(all);
  const auto pass = [](const at::Tensor& rows, const at::Tensor& gradient) {
    nn::BatchNorm2d norm(3);
    norm->to(rows.device(), at::kDouble);
    const at::Tensor x = rows.clone().requires_grad_();
    const at::Tensor y = norm(x);
    y.backward(gradient);
    return std::array{y.detach().cpu(), x.grad().cpu(), norm->running_var.cpu(),
                      norm->weight.grad()};
  };
  const auto whole = pass(all, pull);
  for (const char* backend : {"gloo", "nccl"}) {
    const Report report =
        run_ranks({.world_size = 4, .backend = backend}, [&](const Communicator& ranks) {
          const auto own = [&](const at::Tensor& rows) {
            return rows.split_with_sizes(sizes)[ranks.rank()];
          };
          const auto instance_norm = [&] {
            return nn::InstanceNorm2d(3)(all + ranks.rank() * pull);
          };
          const at::Tensor local = instance_norm();
          const ScopedSyncBatchNorm synced(ranks);
          const auto part = pass(own(all).to(ranks.device()), own(pull).to(ranks.device()));
          EXPECT_TRUE(part[0].allclose(own(whole[0]), 0, 1e-12));
          EXPECT_TRUE(part[1].allclose(own(whole[1]), 0, 1e-12));
          EXPECT_LT(distance(part[2], whole[2]), 1e-12);
          ranks.all_reduce(part[3]);
          EXPECT_LT(distance(part[3].cpu(), whole[3]), 1e-12);
          EXPECT_TRUE(instance_norm().equal(local));
        });
    EXPECT_THAT(report, Completed());
  }
}

LOCKSTEP_GPU_TEST(ZeroRedundancy, ACheckpointLoadsIntoANewModule, /*gpus=*/2) {
  for (const char* strategy : {"ddp", "ddp_spawn"}) {
    const Report report = run({.gpus_per_node = 2}, [&] {
      Scripted model;
      model.configure = [&] {
        return ZeroRedundancyOptimizer(std::make_shared<torch::optim::Adam>(model.parameters()),
                                       model.job().communicator());
      };
      const auto save_and_load = callback({.on_train_end = [&](Job& job) {
        const std::string path =
            job.communicator().broadcast_text(std::to_string(job.global_rank()) + ".ckpt");
        job.save_checkpoint(path);
        job.communicator().barrier();
        ToyModel loaded;
        load_from_checkpoint(loaded, path);
        EXPECT_TRUE(flat(loaded.parameters()).equal(flat(model.parameters())));
      }});
      Trainer(quiet({.strategy = strategy, .max_steps = 3, .callbacks = {save_and_load}}))
          .fit(model);
    });
    EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  }
}

TEST(ZeroRedundancy, ConsolidatesToTheUnshardedStateAndHangsIfRankZeroAsksAlone) {
  const auto step_and_save = [](bool all) {
    return run_ranks({}, [&](const Communicator& ranks) {
      const auto make = [] {
        std::vector parameters{at::ones({3}).requires_grad_(), at::ones({2}).requires_grad_()};
        for (const at::Tensor& each : parameters)
          each.mutable_grad() = at::arange(each.numel(), at::kFloat);
        return std::make_shared<torch::optim::Adam>(parameters);
      };
      const auto plain = make();
      ZeroRedundancyOptimizer sharded(make(), ranks);
      plain->step();
      sharded.step();
      EXPECT_THAT(sharded.local().state(), SizeIs(1));
      if (!all && ranks.rank() != 0) return;
      const State state = sharded.state_dict();
      if (ranks.rank() != 0) return;
      const auto tensors_in = [](const State& saved) {
        std::vector<at::Tensor> tensors;
        lockstep::internal::map_optimizer_state(
            saved, [&](int64_t, const at::Tensor& each) { return tensors.emplace_back(each); });
        return flat(tensors);
      };
      EXPECT_TRUE(tensors_in(state).equal(tensors_in(lockstep::internal::optimizer_state(*plain))));
    });
  };
  EXPECT_THAT(step_and_save(true), Completed());
  EXPECT_THAT(
      step_and_save(false),
      EndedIn(Outcome::kDeadlock, Says("optimizer state", "strategies_test.cc", "finished")));
}

TEST(Zero, SaysWhatItLacks) {
  const auto refusal = [](int stage, const std::function<void(Scripted&)>& arrange) {
    return run({}, [&] {
      Scripted model(Sequential(nn::Identity{}));
      model.register_module("loose", nn::Linear(2, 2));
      arrange(model);
      Trainer(quiet({.devices = 2, .strategy = StrategyOptions{.name = "zero", .stage = stage}}))
          .fit(model);
    });
  };
  EXPECT_THAT(refusal(3, [](Scripted&) {}),
              EndedIn(Outcome::kMisconfigured, Says("Sequential", "stage=2")));
  EXPECT_THAT(refusal(4, [](Scripted&) {}), EndedIn(Outcome::kMisconfigured, Says("stage is 4")));
  EXPECT_THAT(refusal(2,
                      [](Scripted& model) {
                        model.configure = [&] {
                          return Optimizers(torch::optim::LBFGS(model.parameters()));
                        };
                      }),
              EndedIn(Outcome::kMisconfigured, Says("LBFGS", "ZeroRedundancyOptimizer")));
}

Sequential three_layers() { return Sequential(nn::Linear(32, 32), nn::ReLU(), nn::Linear(32, 2)); }

LOCKSTEP_GPU_TEST(Pipeline, TrainsWithValidationAutomaticallyOrManually, /*gpus=*/2) {
  const auto fit = [](bool automatic) {
    return run({.gpus_per_node = 2}, [&] {
      NiceMock<MockHost> host(Calls::kGoThrough);
      EXPECT_CALL(host, init_process_group(Field(&ProcessGroupOptions::timeout, Optional(5s))));
      seed_everything(0);
      Scripted model(three_layers());
      model.automatic_optimization = automatic;
      model.configure = [&] {
        const auto sgd = std::make_shared<torch::optim::SGD>(model.parameters(), 0.05);
        return Optimizers(sgd, std::make_shared<StepLR>(sgd, StepLROptions{.step_size = 5}));
      };
      model.train = [&](const Batch& batch, int64_t index) {
        at::Tensor loss = model.ToyModel::training_step(batch, index);
        if (automatic) return loss;
        const at::Tensor own = model.net()[model.job().is_global_zero() ? 0 : 2].parameters()[0];
        model.manual_backward(loss);
        EXPECT_GT(own.grad().abs().sum().item<double>(), 0);
        model.manual_step(model.optimizer());
        model.optimizer().zero_grad();
        EXPECT_FALSE(own.grad().defined());
        return loss;
      };
      Trainer trainer(
          quiet({.strategy = StrategyOptions{.name = "pipeline", .timeout = 5s, .balance = {2, 1}},
                 .max_epochs = 2}));
      trainer.fit(model, random_loader(64), random_loader(8));
      EXPECT_THAT(trainer.progress_bar_metrics(),
                  ElementsAre(Pair("train_loss", Lt(1)), Pair("val_loss", Lt(1))));
    });
  };
  const Report automatic = fit(true);
  const Report manual = fit(false);
  ASSERT_THAT(automatic, AllOf(Completed(), HasEqualReplicas()));
  ASSERT_THAT(manual, Completed());
  EXPECT_TRUE(weights_of(manual).equal(weights_of(automatic)));
}

TEST(Pipeline, ABalanceThatCannotWorkIsRefusedOnEveryStage) {
  const auto expect_refusal = [](int devices, const std::vector<int64_t>& balance,
                                 const char* precision,
                                 const Matcher<const std::string&>& message) {
    const Report report = run({.gpus_per_node = 4}, [&] {
      ToyModel model(three_layers());
      const auto fit = [&] {
        Trainer(quiet({.devices = devices,
                       .strategy = StrategyOptions{.name = "pipeline", .balance = balance},
                       .precision = precision}))
            .fit(model);
      };
      EXPECT_THAT(fit, ThrowsMessage<MisconfigurationError>(message));
      EXPECT_TRUE(flat(model.parameters()).isfinite().all().item<bool>());
    });
    EXPECT_THAT(report, Completed());  // So every process has ended.
  };
  expect_refusal(2, {2, 2}, "32", Says("sums to 4", "3 layers"));
  expect_refusal(2, {3, 0}, "32", Says("empty stage"));
  expect_refusal(2, {1, 1, 1}, "32", Says("3 stages", "2 devices"));
  expect_refusal(3, {2, 1}, "32", Says("2 stages", "3 devices"));
  expect_refusal(4, {}, "32", Says("4 devices", "3 layers"));
  expect_refusal(2, {2, 1}, "16-mixed", Says("16-bit"));
}

TEST(Pipeline, AnEvenBalanceLeavesNoStageEmpty) {
  using lockstep::internal::even_balance;
  EXPECT_THAT(even_balance(42, 16), ElementsAre(3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 2, 2, 2, 2, 2, 2));
  EXPECT_THAT(even_balance(5, 4), ElementsAre(2, 1, 1, 1));
  EXPECT_THAT(even_balance(38, 8), ElementsAre(5, 5, 5, 5, 5, 5, 4, 4));
}

TEST(Pipeline, StagesDrawTheSameNumbersOutsideTheirLayersAndNewMasksInside) {
  std::array<std::vector<double>, 2> noise;
  std::set<double> masks;
  const Report report = run({.mode = RunMode::kSim, .gpus_per_node = 2}, [&] {
    Scripted model(Sequential(nn::Dropout(0.5), nn::Linear(32, 2)));
    model.configure = [&] { return torch::optim::SGD(model.parameters(), 0); };
    model.train = [&](const Batch& batch, int64_t /*index*/) {
      for (const at::Device device : {model.job().device(), at::Device(at::kCPU)}) {
        noise.at(model.job().global_rank()).push_back(torch::rand({1}, device).item<double>());
      }
      at::Tensor loss = model.net().forward(torch::ones_like(batch["inputs"])).sum();
      masks.insert(loss.item<double>());
      return loss;
    };
    Trainer(quiet({.strategy = "pipeline", .max_steps = 4})).fit(model);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_THAT(noise[0], AllOf(SizeIs(8), Eq(noise[1])));
  EXPECT_THAT(masks, SizeIs(4));
}

TEST(Zero, TheModulesZeroGradClearsTheShardsInManualOptimization) {
  const auto fit = [](const char* strategy) {
    return run({.gpus_per_node = 2}, [&] {
      seed_everything(0);
      Scripted model;
      model.automatic_optimization = false;
      model.train = [&](const Batch& batch, int64_t /*index*/) {
        model.zero_grad();
        model.manual_backward(model.loss(batch));
        model.manual_step(model.optimizer());
        return at::Tensor();
      };
      Trainer(quiet({.strategy = strategy, .precision = 64, .max_steps = 3})).fit(model);
    });
  };
  EXPECT_LT(distance(weights_of(fit("zero")), weights_of(fit("ddp"))), 1e-12);
}

TEST(Strategies, ThawingAParameterIsFollowedOrRefusedByName) {
  const auto fit = [](const char* strategy, int devices, bool as_advised) {
    return run({.gpus_per_node = devices}, [&] {
      seed_everything(0);
      ToyModel model(three_layers());
      const at::Tensor weight = model.parameters().front();
      weight.set_requires_grad(as_advised);
      const auto thaw =
          callback({.on_train_start = [&](Job&) { weight.set_requires_grad(false); },
                    .on_train_batch_end =
                        [&](Job& job) { weight.set_requires_grad(job.global_step() > 1); }});
      TrainerOptions options{
          .strategy = strategy, .precision = 64, .max_steps = 4, .callbacks = {thaw}};
      options.strategy.options.find_unused_parameters = as_advised && devices > 1;
      Trainer(quiet(options)).fit(model, random_loader(16, {.batch_size = 4 / devices}));
    });
  };
  const at::Tensor alone = weights_of(fit("single", 1, false));
  for (const char* strategy : {"ddp", "zero"}) {
    EXPECT_THAT(fit(strategy, 2, false),
                EndedIn(Outcome::kMisconfigured, Says("net.0.weight was thawed")));
    EXPECT_LT(distance(weights_of(fit(strategy, 2, true)), alone), 1e-12) << strategy;
  }
}

TEST(Strategies, AScalarParameterThatIsElsewhereIsNoNan) {
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "zero", .stage = 3}, StrategyOptions{.name = "pipeline"}}) {
    const Report report = run({.gpus_per_node = 2}, [&] {
      nn::PReLU scale;
      scale->weight.set_data(torch::tensor(0.25));
      ToyModel model(Sequential(nn::Linear(32, 2), scale));
      Trainer(quiet({.strategy = strategy, .max_steps = 2})).fit(model);
    });
    EXPECT_THAT(report, AllOf(Completed(), Not(HasFinding("non_finite"))));
  }
}

TEST(Ddp, RanksThatHaveJoinedTakePartInSavesAndRefuseWhatWouldHang) {
  const auto fit = [](int variant) {
    return run({.gpus_per_node = 2}, [&] {
      const DataLoader uneven([](const Shard& shard) -> BatchSource {
        return [left = 5 - 3 * shard.rank]() mutable {
          return left-- > 0 ? std::optional(random_data({.samples = 2})) : std::nullopt;
        };
      });
      Scripted model;
      model.train = [&](const Batch& batch, int64_t /*index*/) {
        model.log("one", 1.0, {.sync_dist = variant == 1});
        return model.loss(batch);
      };
      const auto saver =
          std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.every_n_train_steps = 2});
      TrainerOptions options{.strategy = StrategyOptions{.name = "ddp", .join_uneven_inputs = true},
                             .max_epochs = 1,
                             .callbacks = {saver}};
      if (variant == 2) options.callbacks.push_back(std::make_shared<GpuMemoryProfile>());
      Trainer(quiet(options)).fit(model, uneven);
      EXPECT_EQ(saver->best_model_path().filename(), "epoch=0-step=4.ckpt");
    });
  };
  EXPECT_THAT(fit(0), Completed());
  EXPECT_THAT(fit(1), EndedIn(Outcome::kMisconfigured, Says("sync_dist", "join_uneven_inputs")));
  EXPECT_THAT(fit(2), EndedIn(Outcome::kMisconfigured, Says("GpuMemoryProfile")));
}

}  // namespace
}  // namespace lockstep::test
