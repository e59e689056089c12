// Each check on a program with its mistake, and on correct programs that look similar.

#include <random>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

auto HasNoFinding() { return AllOf(Completed(), Field(&Report::findings, IsEmpty())); }

auto FoundOn(const std::string& code, const std::vector<int>& ranks,
             const Matcher<const std::string&>& message) {
  return Field(&Report::findings, Contains(FieldsAre(code, ranks, message)));
}

Report fit_with(std::vector<Event> list, const StrategyOptions& strategy = {.name = "ddp"}) {
  const Events events(std::move(list));
  return run({.gpus_per_node = 4}, [&] {
    ToyModel model(Sequential(nn::Linear(32, 4), nn::Linear(4, 2)));
    Trainer(quiet({.strategy = strategy, .max_steps = 6, .callbacks = {events.callback()}}))
        .fit(model);
  });
}

/// A hand-written DDP loop over 21 samples in batches of 5, with room for mistakes.
struct Loop {
  bool passes_epoch = true;
  bool seeds_by_rank = false;
  std::function<void(DistributedDataParallel&, const std::function<at::Tensor()>&)> backward =
      [](DistributedDataParallel& ddp, const auto& loss) { ddp.backward(loss()); };

  Report on(int world_size) const {
    return run_ranks({.world_size = world_size, .backend = "nccl"}, [&](const Communicator& ranks) {
      ToyModel model;
      model.to(ranks.device());
      DistributedDataParallel ddp(model, ranks);
      torch::optim::SGD sgd(model.parameters(), 0.1);
      const DataLoader loader = random_loader(21, {.batch_size = 5,
                                                   .shuffle = true,
                                                   .drop_last = true,
                                                   .seed = seeds_by_rank ? ranks.rank() : 0});
      for (int64_t epoch = 0; epoch < 3; ++epoch) {
        Batches batches = loader.open({ranks.rank(), world_size, passes_epoch ? epoch : 0});
        while (const std::optional<Batch> batch = batches.next()) {
          sgd.zero_grad();
          backward(ddp, [&] {
            return model.loss(model.transfer_batch_to_device(*batch, ranks.device()));
          });
          sgd.step();
          note_step(model, {.epoch = epoch,
                            .samples = batches.last_indices(),
                            .dataset_size = 21,
                            .shuffled = true});
        }
      }
    });
  }
};

TEST(ReplicaCheck, NamesTheFirstStepTheParameterAndTheRanks) {
  const Event perturb{.step = 2, .ranks = {2}, .action = actions::perturb_weights()};
  const auto diverged = EndedIn(
      Outcome::kDiverged, Says("net.0.weight", "optimizer step 3", "ranks 0-1, 3", "rank 2 "));
  EXPECT_THAT(fit_with({perturb}), diverged);
  EXPECT_THAT(fit_with({perturb, {.step = 4, .action = actions::kill()}}), diverged);
  EXPECT_THAT(fit_with({perturb}, {.name = "pipeline", .balance = {1, 1}}),
              EndedIn(Outcome::kDiverged, Says("net.0.weight", "rank 0 ", "rank 2 ")));
}

TEST(ReplicaCheck, ABackwardPassThatBypassesDdpIsNamed) {
  const Loop bypass{.backward = [](auto& /*ddp*/, const auto& loss) { loss().backward(); }};
  EXPECT_THAT(bypass.on(4), EndedIn(Outcome::kDiverged, Says("net.0.weight", "optimizer step 1",
                                                             "No gradient reduction ran")));
}

TEST(ReplicaCheck, SyncingTheWrongMicroBatchIsNamed) {
  const Loop early{.backward = [](DistributedDataParallel& ddp, const auto& loss) {
    ddp.backward(loss());
    loss().backward();
  }};
  EXPECT_THAT(early.on(2),
              EndedIn(Outcome::kDiverged,
                      Says("optimizer step 1", "micro-batch that was not synchronized")));
}

TEST(NonFiniteCheck, NamesTheRankWhereItAroseAndNotThoseThatCaughtIt) {
  const Action spoil_gradients = [](const EventContext& context) {
    context.spoilers.emplace_back([](const at::Tensor& loss) {
      loss.register_hook([](const at::Tensor& gradient) { return gradient * INFINITY; });
    });
  };
  for (const char* strategy : {"ddp", "zero"}) {
    EXPECT_THAT(
        fit_with({{.step = 3, .ranks = {2}, .action = actions::nan_loss()}}, {.name = strategy}),
        AllOf(Completed(), FoundOn("non_finite", {2}, Says("the loss", "step 3"))));
    EXPECT_THAT(
        fit_with({{.step = 1, .ranks = {1}, .action = spoil_gradients}}, {.name = strategy}),
        FoundOn("non_finite", {1}, Says("the gradients", "step 1")));
  }
}

TEST(NonFiniteCheck, AllowsTheOverflowsOfLossScaling) {
  EXPECT_THAT(
      run({.gpus_per_node = 2},
          [] {
            ToyModel model;
            const auto scaling =
                std::make_shared<Float16MixedPrecision>(LossScaling{.init_scale = 0x1p24});
            Trainer(quiet({.strategy = "ddp", .precision = scaling, .max_epochs = 1})).fit(model);
            EXPECT_LT(scaling->scale(), 0x1p20);
          }),
      HasNoFinding());
}

TEST(MemoryCheck, FindsGrowthAndWhatIsLeft) {
  std::vector<Event> leak;
  for (int64_t step = 1; step < 6; ++step)
    leak.push_back({.step = step, .ranks = {1}, .action = actions::allocate(1 << 20)});
  EXPECT_THAT(fit_with(leak),
              AllOf(FoundOn("memory_growth", {1}, Says("4 steps from step 1", "1.0 MiB")),
                    FoundOn("memory_left", {1}, Says("5.0 MiB"))));
  EXPECT_THAT(fit_with({leak[0]}), Not(HasFinding("memory_growth")));
}

TEST(MemoryCheck, AllowsMetricsThatKeepInputsGrowingBatchesAndDataOnTheGpu) {
  EXPECT_THAT(run({.gpus_per_node = 1},
                  [] {
                    const at::Tensor resident = at::zeros({1000}, "cuda:0");
                    Scripted model;
                    const auto kept = model.register_module(
                        "kept", std::make_shared<metrics::SpearmanCorrCoef>());
                    model.train = [&](const Batch& batch, int64_t /*index*/) {
                      kept->update(batch["inputs"].select(1, 0), batch["inputs"].select(1, 1));
                      model.log("kept", *kept);
                      return model.loss(batch);
                    };
                    const Stream growing = [](const Shard& /*shard*/) {
                      return [size = int64_t{1}]() mutable {
                        return std::optional(random_data({.samples = ++size}));
                      };
                    };
                    Trainer(quiet({.max_steps = 12})).fit(model, DataLoader(growing));
                  }),
              HasNoFinding());
}

TEST(SampleCheck, FindsAnEpochThatWasNeverPassedToTheSampler) {
  for (const int world_size : {1, 2}) {
    EXPECT_THAT(Loop{.passes_epoch = false}.on(world_size),
                HasFinding("same_order", Says("Epochs 0 and 1")));
    EXPECT_THAT(Loop{}.on(world_size), HasNoFinding());
  }
}

/// LibTorch's own loader and sampler. The loader is made once, or for each epoch.
Report read_with_libtorch(int64_t size, int epochs, bool makes_new_loaders, int first_seed = 0) {
  return run_ranks({.world_size = 2}, [&](const Communicator& ranks) {
    namespace data = torch::data;
    const nn::Module model;
    data::samplers::DistributedRandomSampler sampler(size, 2, ranks.rank());
    const auto make = [&] {
      return data::make_data_loader(data::datasets::TensorDataset(at::arange(size)), sampler,
                                    data::DataLoaderOptions(1));
    };
    auto loader = make();
    for (int epoch = 0; epoch < epochs; ++epoch) {
      sampler.set_epoch(first_seed + epoch);
      if (makes_new_loaders) loader = make();
      for (const auto& examples : *loader) {
        const std::vector ids{examples[0].data.item<int64_t>()};
        note_step(model, {.epoch = epoch, .samples = ids, .dataset_size = size, .shuffled = true});
      }
    }
  });
}

TEST(SampleCheck, FindsOneOrderOnceChanceCannotExplainIt) {
  // 8 samples have 40,320 orders, and 4 have 24. 24^4 is the first power above 100,000.
  EXPECT_THAT(read_with_libtorch(8, 3, false).findings,
              ElementsAre(FieldsAre("same_order", _, Says("Epochs 0 to 2", "keeps a copy"))));
  EXPECT_THAT(read_with_libtorch(4, 5, false), HasFinding("same_order", Says("Epochs 0 to 4")));
  EXPECT_THAT(read_with_libtorch(4, 4, false), HasNoFinding());
}

TEST(SampleCheck, AllowsTheRepeatsOfFairShuffles) {
  for (int trial = 0; trial < 12; ++trial)
    EXPECT_THAT(read_with_libtorch(2 + trial % 3 * 2, 30, true, 30 * trial), HasNoFinding());
}

TEST(SampleCheck, FindsRanksThatShuffleDifferently) {
  EXPECT_THAT(Loop{.seeds_by_rank = true}.on(2), HasFinding("duplicate_samples"));
  const Report report = run({}, [] {
    ToyModel model;
    Trainer trainer(quiet({.devices = 2, .strategy = "ddp", .max_epochs = 1}));
    trainer.fit(model, random_loader(64, {.shuffle = true, .seed = trainer.global_rank()}));
  });
  const auto first = sample_indices(64, {0, 2}, {.shuffle = true, .seed = 0});
  const auto both =
      std::ranges::count_if(sample_indices(64, {1, 2}, {.shuffle = true, .seed = 1}),
                            [&](int64_t index) { return std::ranges::count(first, index) > 0; });
  EXPECT_THAT(report,
              AllOf(FoundOn("duplicate_samples", {0, 1}, Says(std::to_string(both) + " times")),
                    HasFinding("dropped_samples", Says(std::to_string(both) + " of the 64"))));
}

TEST(SampleCheck, FindsAStreamThatIgnoresItsShard) {
  EXPECT_THAT(run({},
                  [] {
                    ToyModel model;
                    const Stream same = [](const Shard& /*shard*/) {
                      return [seed = 0U]() mutable {
                        return std::optional(random_data({.samples = 2, .seed = ++seed}));
                      };
                    };
                    Trainer(quiet({.devices = 3, .strategy = "ddp", .max_steps = 3}))
                        .fit(model, DataLoader(same));
                  }),
              FoundOn("duplicate_samples", {0, 1, 2}, Says("same batches")));
}

TEST(SampleCheck, AllowsPaddingLimitsDropLastAndNoShuffling) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 40; ++trial) {
    const int devices = 1 + static_cast<int>(random() % 5);
    const int64_t batch = 1 + random() % 4;
    const LoaderOptions options{batch, random() % 2 == 0, random() % 2 == 0};
    const int64_t size = (options.drop_last ? devices * batch : 1) + random() % 30;
    const BatchCount limit = random() % 3 == 0 ? BatchCount(2) : BatchCount(1.0);
    EXPECT_THAT(run({},
                    [&] {
                      ToyModel model;
                      // It validates on a part of its training data, which is its own business.
                      const Batch all = random_data({.samples = size});
                      const Batch part =
                          all.map([](const at::Tensor& rows) { return rows.slice(0, -2); });
                      Trainer(quiet({.devices = devices,
                                     .strategy = "ddp",
                                     .max_epochs = 3,
                                     .limit_train_batches = limit}))
                          .fit(model, DataLoader(all, options), DataLoader(part));
                    }),
                HasNoFinding())
        << "trial " << trial;
  }
}

TEST(SplitCheck, CountsTheValidationSamplesThatAnotherRankTrainedOn) {
  std::set<int64_t> trained;
  std::set<int64_t> validated;
  const auto fit = [&](bool shared_seed) {
    trained = validated = {};
    return run({}, [&] {
      Scripted model;
      Trainer trainer(
          quiet({.devices = 2, .strategy = "ddp", .max_epochs = 1, .num_sanity_val_steps = 0}));
      torch::manual_seed(shared_seed ? 1 : 1 + trainer.global_rank());
      const at::Tensor order = at::randperm(100);
      model.train = [&](const Batch& batch, int64_t /*index*/) {
        trained.insert(batch["id"].item<int64_t>());
        return model.parameters()[0].sum() + model.parameters()[1].sum();
      };
      model.validate = [&](const Batch& batch, int64_t) {
        validated.insert(batch["id"].item<int64_t>());
      };
      trainer.fit(model, DataLoader(Batch{{"id", order.slice(0, 0, 80)}}),
                  DataLoader(Batch{{"id", order.slice(0, 80)}}));
    });
  };
  EXPECT_THAT(fit(/*shared_seed=*/true), HasNoFinding());
  const Report report = fit(/*shared_seed=*/false);
  const auto leaked =
      std::ranges::count_if(validated, [&](int64_t id) { return trained.contains(id); });
  EXPECT_THAT(report, FoundOn("split_differs", {0, 1},
                              Says("on " + std::to_string(leaked) + " of the validation")));
}

}  // namespace
}  // namespace lockstep::test
