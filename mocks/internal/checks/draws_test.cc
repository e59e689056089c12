// Data-parallel ranks that draw the same random numbers, and the cure.

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

auto DrewAlike(const std::vector<int>& ranks, const std::string& cure) {
  return Field(&Report::findings, ElementsAre(FieldsAre("same_random_numbers", ranks, Says(cure))));
}
auto DrewApart() { return AllOf(Completed(), Field(&Report::findings, IsEmpty())); }

/// Prints a dropout mask in each step from `first_step` on.
struct Masking : ToyModel {
  Masking() : ToyModel(Sequential(nn::Linear(32, 4), nn::Dropout(0), nn::Linear(4, 2))) {}
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    if (job().global_step() < first_step) return loss(batch);
    const at::Tensor mask = at::dropout(at::ones({64}, job().device()), 0.5, /*train=*/true);
    current_host().print(c10::str(mask.cpu().view({1, -1})));
    return loss(batch) * mask.mean();
  }
  int64_t first_step = 0;
};

Report fit_masking(const TrainerOptions& options, int64_t first_step = 0) {
  return run({.gpus_per_node = options.accelerator.name == "cpu" ? 0 : 4}, [&] {
    seed_everything(5);
    Masking model;
    model.first_step = first_step;
    Trainer(quiet(options)).fit(model);
  });
}

TEST(DrawCheck, CountsWhatAPipelinesLayersDrawButNotHowItSeedsThem) {
  const auto fit = [](double dropout) {
    return run({.gpus_per_node = 4}, [&] {
      seed_everything(5);
      ToyModel model(Sequential(nn::Linear(32, 4), nn::Dropout(dropout), nn::Linear(4, 2)));
      const StrategyOptions two_replicas{.name = "pipeline", .balance = {2, 1}};
      Trainer(quiet({.strategy = two_replicas, .max_steps = 2})).fit(model);
    });
  };
  EXPECT_THAT(fit(0), DrewApart());
  EXPECT_THAT(fit(0.5), HasFinding("same_random_numbers"));
}

TEST(DrawCheck, FindsOneSeedForAllAndNamesTheCure) {
  for (const char* accelerator : {"cpu", "gpu"}) {
    TrainerOptions options{
        .accelerator = accelerator, .devices = 4, .strategy = "ddp", .max_steps = 1};
    const Report alike = fit_masking(options);
    EXPECT_THAT(alike, DrewAlike({0, 1, 2, 3}, "seed_each_rank"));
    EXPECT_EQ(alike.rank(0).output, alike.rank(3).output);

    options.seed_each_rank = true;
    const Report cured = fit_masking(options);
    EXPECT_THAT(cured, DrewApart());
    std::set<std::string> masks;
    for (const RankReport& rank : cured.ranks) masks.insert(rank.output);
    EXPECT_THAT(masks, SizeIs(4));
  }
}

TEST(DrawCheck, FindsDrawsThatBeginLateAndAllowsNone) {
  const TrainerOptions options{.strategy = "zero", .max_steps = 9};
  EXPECT_THAT(fit_masking(options, 5), DrewAlike({0, 1, 2, 3}, "step 8"));
  EXPECT_THAT(fit_masking(options, 9), DrewApart());
}

TEST(DrawCheck, StagesOfOnePipelineAreNoPeers) {
  const auto fit = [](int gpus) {
    return run({.gpus_per_node = gpus}, [] {
      seed_everything(5);
      ToyModel model(Sequential(nn::Linear(32, 4), nn::Dropout(), nn::Dropout(), nn::Linear(4, 2)));
      Trainer(quiet({.strategy = StrategyOptions{.name = "pipeline", .balance = {2, 2}},
                     .max_steps = 2}))
          .fit(model);
    });
  };
  EXPECT_THAT(fit(2), DrewApart());
  EXPECT_THAT(fit(4), DrewAlike({0, 1, 2, 3}, "seed_each_rank"));
}

TEST(DrawCheck, AllowsAStreamThatDrawsForAllRanksAndNoiseOnTheGradients) {
  const Report report = run({.gpus_per_node = 2}, [] {
    seed_everything(5);
    const Stream global = [](const Shard& shard) {
      return [shard]() {
        return std::optional(Batch{{"inputs", at::randn({4, 32}).chunk(2)[shard.rank]},
                                   {"targets", at::zeros({2, 2})}});
      };
    };
    const CallbackPtr noise = callback({.on_before_optimizer_step = [](Job& job) {
      for (const at::Tensor& each : job.module().parameters())
        each.grad().add_(at::randn_like(each));
    }});
    ToyModel model;
    Trainer(quiet({.strategy = "ddp", .max_steps = 4, .callbacks = {noise}}))
        .fit(model, DataLoader(global));
  });
  EXPECT_THAT(report, DrewApart());
}

TEST(SeedEachRank, ResumesExactly) {
  for (const int64_t accumulation : {1, 3}) {
    EXPECT_TRUE(resumes_exactly<Masking>({.steps = 4, .configure = [&](TrainerOptions& options) {
                                            options.seed_each_rank = true;
                                            options.accumulate_grad_batches = accumulation;
                                          }}));
  }
}

TEST(SeedEachRank, TakesEffectOnACheckpointThatWasSavedWithoutIt) {
  const Report report = run({.gpus_per_node = 2}, [] {
    seed_everything(5);
    Masking model;
    model.first_step = 2;
    const auto saving = std::make_shared<ModelCheckpoint>(
        ModelCheckpointOptions{.dirpath = "saved", .save_last = true, .every_n_train_steps = 2});
    Trainer(quiet({.strategy = "ddp", .max_steps = 2, .callbacks = {saving}})).fit(model);
    Trainer(quiet({.strategy = "ddp", .max_steps = 3, .seed_each_rank = true}))
        .fit(model, {.ckpt_path = "saved/last.ckpt"});
  });
  EXPECT_THAT(report, AllOf(Completed(), Not(HasFinding("same_random_numbers"))));
  EXPECT_THAT(report.rank(0).output, AllOf(Says("Resuming"), Not(EndsWith(report.rank(1).output))));
}

enum class Seeding { kShared, kByRank, kSlicesShareOne };

/// Three steps on what `input` makes of a row of ones.
Report draw_by_hand(const std::function<at::Tensor(const at::Tensor&, int rank)>& input,
                    Seeding seeding = Seeding::kShared) {
  return run_ranks({.world_size = 2, .backend = "nccl"}, [&](const Communicator& ranks) {
    const bool sliced = seeding == Seeding::kSlicesShareOne;
    torch::manual_seed(sliced ? ranks.rank() : 0);
    nn::Linear model(8, 1);
    model->to(ranks.device());
    torch::manual_seed(seeding == Seeding::kByRank ? ranks.rank() : 0);
    torch::optim::SGD sgd(model->parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      sgd.zero_grad();
      model(input(at::ones({1, 8}, ranks.device()), ranks.rank())).square().sum().backward();
      for (const at::Tensor& each : model->parameters()) {
        if (!sliced) ranks.all_reduce(each.grad());
      }
      sgd.step();
      note_step(*model);
    }
  });
}

TEST(DrawCheck, FindsSharedMasksAndNoiseInAHandWrittenLoop) {
  const auto masked = [](const at::Tensor& x, int) { return at::dropout(x, 0.5, true).slice(0); };
  const auto noisy = [](const at::Tensor& x, int) { return x + at::randn_like(x); };
  EXPECT_THAT(draw_by_hand(masked), DrewAlike({0, 1}, "manual_seed(seed + rank)"));
  EXPECT_THAT(draw_by_hand(noisy), DrewAlike({0, 1}, "manual_seed(seed + rank)"));
  EXPECT_THAT(draw_by_hand(masked, Seeding::kByRank), DrewApart());
  EXPECT_THAT(draw_by_hand(noisy, Seeding::kByRank), DrewApart());
  EXPECT_THAT(draw_by_hand(masked, Seeding::kSlicesShareOne), DrewApart());
}

TEST(DrawCheck, AllowsALoopThatDrawsOneBatchOrOneOrderForAllRanks) {
  EXPECT_THAT(draw_by_hand([](const at::Tensor& x, int rank) {
                return at::dropout(at::randn({2, 8}, x.device()).chunk(2)[rank], 0, true);
              }),
              DrewApart());
  EXPECT_THAT(draw_by_hand([](const at::Tensor& x, int rank) {
                return x * at::randperm(4).const_data_ptr<int64_t>()[rank];
              }),
              DrewApart());
}

}  // namespace
}  // namespace lockstep::test
