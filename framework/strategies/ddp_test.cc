// Data-parallel training: devices, barriers, launching, and gradients that do not all arrive.

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

LOCKSTEP_GPU_TEST(Ddp, EachRankTrainsOnItsOwnGpuAndGivesItBack, /*gpus=*/2) {
  LOCKSTEP_SKIP_UNLESS({.separate_gpus = 2});
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    model.configure = [&] { return Optimizers(torch::optim::Adam(model.parameters())); };
    int64_t held = 0;
    const auto check = callback({.on_train_start = [&](Job& job) {
      EXPECT_EQ(job.device(), at::Device(at::kCUDA, job.local_rank()));
      EXPECT_EQ(model.parameters()[0].device(), job.device());
      held = current_host().gpu_memory(job.local_rank()).allocated_bytes;
    }});
    Trainer trainer(quiet({.gpus = 2, .strategy = "ddp", .max_steps = 2, .callbacks = {check}}));
    trainer.fit(model);
    EXPECT_TRUE(model.parameters()[0].is_cpu());
    EXPECT_LT(current_host().gpu_memory(trainer.local_rank()).allocated_bytes, held);
  });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(report.ranks, Each(Field(&RankReport::gpu_bytes_at_exit, 0)));
}

LOCKSTEP_GPU_TEST(Ddp, WrapsForFittingOnlyAndBarriersWorkBeforeAndAfter, /*gpus=*/2) {
  const Report report = run({.gpus_per_node = 2}, [] {
    ToyModel model;
    const auto strategy = std::make_shared<DdpStrategy>();
    std::vector<bool> wrapped;
    const auto note = [&](Job& job) {
      job.communicator().barrier("a name");
      wrapped.push_back(strategy->wrapped());
    };
    const auto notes = callback(
        {.setup = note, .on_train_start = note, .on_validation_end = note, .on_test_start = note});
    Trainer trainer(quiet({.strategy = strategy, .max_steps = 1, .callbacks = {notes}}));
    trainer.fit(model);
    EXPECT_THAT(std::exchange(wrapped, {}), ElementsAre(false, true));
    trainer.validate(model, random_loader(4));
    trainer.test(model);
    trainer.predict(model, random_loader(4));
    EXPECT_THAT(wrapped, AllOf(SizeIs(5), Each(false)));
  });
  EXPECT_THAT(report, Completed());
}

LOCKSTEP_GPU_TEST(Ddp, BarrierUsesTheRanksOwnGpu, /*gpus=*/4) {
  LOCKSTEP_SKIP_UNLESS({.separate_gpus = 4});
  const Report report = run({.gpus_per_node = 4}, [] {
    NiceMock<MockHost> host(Calls::kGoThrough);
    ToyModel model;
    Trainer trainer(quiet({.devices = {1, 3}, .strategy = "ddp", .max_steps = 2}));
    host.on_backend([&](MockBackend& backend) {
      EXPECT_CALL(backend, barrier(OnDevices({trainer.local_rank() == 0 ? 1 : 3})))
          .Times(AtLeast(1));
    });
    EXPECT_CALL(host, init_process_group);
    trainer.fit(model);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_THAT(report.ranks, ElementsAre(UsedOnlyGpu(1), UsedOnlyGpu(3)));
}

struct OwnEnvironment : ClusterEnvironment {
  explicit OwnEnvironment(ClusterFacts given) : facts(std::move(given)) {}
  std::string name() const override { return "own"; }
  ClusterFacts read(const Machine& /*machine*/) const override { return facts; }
  ClusterFacts facts;
};

TEST(Ddp, ALocalRankAboveZeroMayNotLaunchOthers) {
  const ScopedEnv variables(ScopedEnv::Changes{{"LOCAL_RANK", "1"}});
  const auto environment = std::make_shared<OwnEnvironment>(ClusterFacts{});
  EXPECT_THAT([&] { Trainer({.devices = 2, .strategy = "ddp", .environment = environment}); },
              Refuses("local rank 1", "tried to launch others"));
}

TEST(Ddp, LaunchesNothingIfTheEnvironmentHas) {
  NiceMock<MockHost> host;
  EXPECT_CALL(host, relaunch).Times(0);
  MockFunction<void(Job&)> work;
  EXPECT_CALL(work, Call);
  ToyModel model;
  const auto environment = std::make_shared<OwnEnvironment>(
      ClusterFacts{.creates_processes_externally = true, .world_size = 2, .main_port = 1234});
  Trainer(quiet({.devices = 2,
                 .strategy = "ddp",
                 .environment = environment,
                 .max_steps = 1,
                 .callbacks = {callback({.on_train_start = work.AsStdFunction()})}}))
      .fit(model);
}

TEST(Ddp, LaunchesTheOthersOnceAndConnectsWithItsTimeout) {
  NiceMock<MockHost> host;
  EXPECT_CALL(host,
              relaunch(ElementsAre(Field(&Child::variables, Contains(Pair("LOCAL_RANK", "1"))),
                                   Field(&Child::rank, 2))));
  EXPECT_CALL(host, init_process_group(FieldsAre("gloo", 0, 3, "127.0.0.1", _, Optional(30s))));
  ToyModel model;
  Trainer trainer(quiet(
      {.devices = 3, .strategy = StrategyOptions{.name = "ddp", .timeout = 30s}, .max_steps = 1}));
  trainer.fit(model);
  trainer.test(model);
}

LOCKSTEP_GPU_TEST(Ddp, ParametersAreOnTheGpuForConfigureOptimizersWhichMayReturnNone, /*gpus=*/2) {
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    model.configure = [&] {
      EXPECT_TRUE(model.parameters()[0].is_cuda());
      return Optimizers();
    };
    Trainer(quiet({.strategy = "ddp", .max_steps = 2})).fit(model);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(report.rank(1).steps, 2);
}

LOCKSTEP_GPU_TEST(Ddp, PassedLoadersWorkAsTheModulesOwnDo, /*gpus=*/2) {
  const auto fit = [](bool passed) {
    return run({.gpus_per_node = 2}, [&] {
      seed_everything(0);
      ToyModel model;
      Trainer(quiet({.strategy = "ddp", .max_epochs = 1}))
          .fit(model, {.train_dataloader = passed ? model.train_dataloader() : std::nullopt});
    });
  };
  const Report passed = fit(true);
  EXPECT_EQ(passed.rank(0).steps, 16);
  EXPECT_TRUE(weights_of(passed).equal(weights_of(fit(false))));
}

// Copying the module back waits for the GPU, which may be stuck in a collective.
TEST(Ddp, AFailureIsReportedOnceAndBeforeTheModuleLeavesItsGpu) {
  struct Listening : ForwardingHost, Observer {
    Observer& observer() override { return *this; }
    void on_failure(const std::exception& error) override { heard(error.what()); }
    std::function<void(const std::string&)> heard;
  };
  const Report report = run({.gpus_per_node = 2}, [] {
    Scripted model;
    model.train = [](const Batch& /*batch*/, int64_t /*index*/) -> at::Tensor {
      throw Error("No.");
    };
    std::vector<std::pair<std::string, bool>> failures;
    Listening host;
    host.heard = [&](const std::string& message) {
      failures.emplace_back(message, model.parameters()[0].is_cuda());
    };
    const ScopedHost scope(host);
    Trainer trainer(quiet({.strategy = "ddp"}));
    for (int call = 0; call < 2; ++call) EXPECT_THROW(trainer.fit(model), Error);
    EXPECT_THAT(failures, ElementsAre(Pair("No.", true), Pair("No.", true)));
    EXPECT_TRUE(model.parameters()[0].is_cpu());
  });
  EXPECT_THAT(report, Completed());
}

TEST(Ddp, AccumulationReducesOncePerStep) {
  const Report report = run({}, [] {
    NiceMock<MockHost> host(Calls::kGoThrough);
    host.on_backend([](MockBackend& backend) {
      EXPECT_CALL(backend, allreduce).Times(AnyNumber());
      EXPECT_CALL(backend, allreduce(ElementsAre(Property(&at::Tensor::numel, 66)), _)).Times(4);
    });
    ToyModel model;
    Trainer(quiet({.devices = 2, .strategy = "ddp", .max_epochs = 1, .accumulate_grad_batches = 4}))
        .fit(model);
  });
  EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
}

TEST(Ddp, AStopOnOneRankStopsAllAtThatStep) {
  const Events events({{.step = 3, .ranks = {2}, .action = actions::stop()}});
  const Report report = run({}, [&] {
    ToyModel model;
    Trainer(quiet({.devices = 3, .strategy = "ddp", .callbacks = {events.callback()}})).fit(model);
  });
  ASSERT_THAT(report, Completed());
  EXPECT_THAT(report.ranks, Each(Field(&RankReport::steps, 4)));
}

TEST(Ddp, ALayerRunWithoutGradientsIsNamedEvenAlone) {
  for (const int devices : {1, 2}) {
    const auto fit = [&](bool allowed) {
      return run({.gpus_per_node = 2}, [&] {
        Scripted model;
        nn::Linear frozen = model.register_module("frozen", nn::Linear(32, 32));
        model.train = [&](const Batch& batch, int64_t /*index*/) {
          return model.loss(
              {{"inputs", frozen(batch["inputs"]).detach()}, {"targets", batch["targets"]}});
        };
        Trainer(
            quiet({.devices = devices,
                   .strategy = StrategyOptions{.name = "ddp", .find_unused_parameters = allowed},
                   .max_steps = 3}))
            .fit(model);
      });
    };
    EXPECT_THAT(fit(false),
                EndedIn(Outcome::kCrashed, AllOf(Says("step 0", "frozen.weight, frozen.bias",
                                                      "find_unused_parameters"),
                                                 Not(HasSubstr("net.0")))));
    EXPECT_THAT(fit(true), AllOf(Completed(), HasEqualReplicas()));
  }
}

TEST(Ddp, AConstantLossOnOneRankIsNamed) {
  const Events events({{.step = 3, .ranks = {1}, .action = actions::detach_loss()}});
  const Report report = run({.gpus_per_node = 2}, [&] {
    ToyModel model;
    Trainer(quiet({.strategy = "ddp", .callbacks = {events.callback()}})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCrashed, Says("rank 1, step 3", "depends on no parameter",
                                                      "rank 0  waiting", "gradients")));
}

TEST(DistributedDataParallel, AveragesGradientsInAHandWrittenLoop) {
  for (const char* backend : {"gloo", "nccl"}) {
    const Report report = run_ranks({.backend = backend}, [](const Communicator& ranks) {
      nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
      layer->to(ranks.device());
      DistributedDataParallel ddp(*layer, ranks, {.find_unused_parameters = true});
      const auto loss = [&](double input) {
        return layer(at::full({1}, input, ranks.device())).sum();
      };
      const auto take_gradient = [&] {
        return std::exchange(layer->weight.mutable_grad(), {}).item<double>();
      };
      EXPECT_TRUE(ranks.all_equal(std::to_string(layer->weight.item<float>())));

      loss(1 + ranks.rank()).backward();  // Accumulated: 1 + 3 and 2 + 5.
      ddp.backward(loss(3 + 2 * ranks.rank()));
      EXPECT_EQ(take_gradient(), 5.5);

      ddp.backward(ranks.rank() == 0 ? loss(3) : 0 * loss(1));
      EXPECT_EQ(take_gradient(), 1.5);
      ddp.backward(ranks.rank() == 0 ? loss(3) : at::zeros({}));
      EXPECT_EQ(take_gradient(), 1.5);
      ranks.rank() == 0 ? ddp.backward(loss(3)) : ddp.reduce_gradients();
      EXPECT_EQ(take_gradient(), 1.5);
    });
    EXPECT_THAT(report, Completed());
  }
}

TEST(DistributedDataParallel, RefusesRanksThatBuiltDifferentModels) {
  const Report report = run_ranks({.world_size = 3}, [](const Communicator& ranks) {
    Sequential net(nn::Linear(2, 2), nn::Linear(2, ranks.rank() == 2 ? 5 : 4));
    const DistributedDataParallel ddp(net, ranks);
  });
  EXPECT_THAT(report,
              EndedIn(Outcome::kMisconfigured, Says("rank 0 has 1.weight as float32[4, 2]",
                                                    "rank 2 has 1.weight as float32[5, 2]")));
}

TEST(DistributedDataParallel, SmallerBucketsMeanMoreReductions) {
  for (const auto& [megabytes, reductions] : {std::pair{25.0, 1}, {0.25, 3}}) {
    NiceMock<MockHost> host;
    MockBackend* backend = nullptr;
    host.on_backend([&](MockBackend& made) { backend = &made; });
    const auto quarter = [] { return nn::Linear(nn::LinearOptions(256, 256).bias(false)); };
    Sequential net(quarter(), quarter(), quarter());
    DistributedDataParallel ddp(net, {host.init_process_group({.world_size = 2}), at::kCPU},
                                {.bucket_cap_mb = megabytes});
    EXPECT_CALL(*backend, allreduce).Times(reductions);
    ddp.backward(net.forward(at::ones({256})).sum());
  }
}

}  // namespace
}  // namespace lockstep::test
