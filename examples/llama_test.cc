// A nested model on every mesh, against a plain LibTorch loop in one process.

#include "lockstep/examples/llama.h"

#include <c10/util/ThreadLocalDebugInfo.h>

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

constexpr int64_t kGlobalBatch = 24;
constexpr int64_t kBatches = 3;  // Two make a step, and the last is one by itself.
constexpr double kClip = 0.2;

llama::Config small(bool tied) {
  return {.vocab_size = 50,
          .hidden_size = 16,
          .intermediate_size = 11,
          .num_layers = 8,
          .num_heads = 8,
          .num_kv_heads = 8,
          .tie_word_embeddings = tied};
}

/// Of 1 to 6 tokens. One token alone has nothing to predict.
Batch texts(int64_t count, int64_t vocabulary = 50) {
  const at::Generator generator = at::detail::createCPUGenerator(3);
  const at::Tensor ids = at::randint(vocabulary, {count, 6}, generator, at::kLong);
  const at::Tensor mask = at::arange(6) < at::randint(1, 7, {count, 1}, generator, at::kLong);
  return {{"ids", ids}, {"mask", mask}, {"labels", ids.masked_fill(~mask, llama::kIgnoreIndex)}};
}

at::Tensor tokens_of(const Batch& batch) {
  return batch["labels"].slice(1, 1).ne(llama::kIgnoreIndex).sum();
}

at::Tensor loss_of(llama::ForCausalLM& net, const Batch& batch) {
  return llama::causal_lm_loss(net(batch["ids"], batch["mask"]), batch["labels"]);
}

struct Language : Module {
  explicit Language(const llama::Config& given)
      : config(given), net(register_module("net", llama::ForCausalLM(given))) {}

  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    count_tokens(tokens_of(batch));
    return loss_of(net, batch);
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor logits = join_columns(net(batch["ids"], batch["mask"]));
    log("first_logit", logits.select(2, -1).select(1, 0).mean());
  }
  Optimizers configure_optimizers() override { return llama::make_adamw(*this, 0.01); }
  std::shared_ptr<Module> replicate() const override { return std::make_shared<Language>(config); }

  llama::Config config;
  llama::ForCausalLM net;
};

std::shared_ptr<Language> build(const llama::Config& config, bool hollow) {
  seed_everything(1);
  const auto make = [&] { return std::make_shared<Language>(config); };
  return hollow ? without_storage(make) : make();
}

struct Expected {
  at::Tensor weights;
  double first_logit = 0;
};

/// Each step is one batch, with LibTorch's own loss.
Expected by_hand(const llama::Config& config, bool hollow) {
  const auto model = build(config, hollow);
  model->to(at::kDouble);
  const auto adam = llama::make_adamw(*model, 0.01);
  const Batch all = texts(kBatches * kGlobalBatch);
  for (const int64_t start : {int64_t{0}, 2 * kGlobalBatch}) {
    const Batch batch =
        all.map([&](auto& x) { return x.slice(0, start, start + 2 * kGlobalBatch); });
    const at::Tensor logits = model->net(batch["ids"], batch["mask"]).slice(1, 0, -1);
    adam->zero_grad();
    at::cross_entropy_loss(logits.flatten(0, 1), batch["labels"].slice(1, 1).flatten()).backward();
    EXPECT_GT(nn::utils::clip_grad_norm_(model->parameters(), kClip), kClip);
    adam->step();
  }
  const Batch held_out = texts(7);
  const at::Tensor logits = model->net(held_out["ids"], held_out["mask"]);
  return {flat(model->parameters()), logits.select(2, -1).select(1, 0).mean().item<double>()};
}

const Expected& expected(bool tied, bool hollow) {
  static std::map<std::pair<bool, bool>, Expected> known;
  if (!known.contains({tied, hollow})) known[{tied, hollow}] = by_hand(small(tied), hollow);
  return known[{tied, hollow}];
}

struct Layout {
  int replicate = 1;
  int shard = 1;
  int tensor = 1;
  int pipeline = 1;
  int stage = 3;
  bool tied = true;
  bool hollow = true;
  Recompute recompute = Recompute::kNone;

  int devices() const { return replicate * shard * tensor * pipeline; }
  StrategyOptions strategy() const {
    return {.name = "mesh",
            .bucket_cap_mb = 0.01,
            .stage = stage,
            .microbatches = pipeline > 1 ? 5 : 1,
            .replicate = replicate,
            .shard = shard,
            .tensor = tensor,
            .pipeline = pipeline,
            .gather_at_end = true};
  }
  std::string label() const {
    return fmt::format("replicate{}_shard{}_tensor{}_pipeline{}_stage{}", replicate, shard, tensor,
                       pipeline, stage);
  }
};

/// Every one of 8 GPUs, with every stage where it shards. The other choices take turns.
std::vector<Layout> layouts_of_eight() {
  std::vector<Layout> all;
  for (int code = 0; code < 4 * 4 * 4 * 4 * 3; ++code) {
    const auto size = [&](int digit) { return 1 << (code / 3 >> (2 * digit) & 3); };
    Layout layout{size(0), size(1), size(2), size(3), 3 - code % 3};
    if (layout.devices() != 8 || (layout.shard == 1 && layout.stage < 3)) continue;
    layout.tied = all.size() % 5 < 3;
    layout.hollow = all.size() % 2 == 0;
    layout.recompute = static_cast<Recompute>(all.size() % 7 % 3);
    all.push_back(layout);
  }
  return all;
}

TrainerOptions options_of(const StrategyOptions& strategy) {
  return quiet({.strategy = strategy,
                .precision = 64,
                .max_epochs = 1,
                .num_sanity_val_steps = 0,
                .accumulate_grad_batches = 2,
                .gradient_clip_val = kClip});
}

DataLoader loader_for(int shards) {
  return DataLoader(texts(kBatches * kGlobalBatch), {.batch_size = kGlobalBatch / shards});
}

void expect_as_by_hand(const Layout& layout, const StrategyOptions& strategy, RunMode mode) {
  const Report report = run({.mode = mode, .gpus_per_node = layout.devices()}, [&] {
    const auto model = build(small(layout.tied), layout.hollow);
    recompute(*model->net->model->layers, layout.recompute);
    Trainer(options_of(strategy))
        .fit(*model, loader_for(layout.replicate * layout.shard),
             DataLoader(texts(7), {.batch_size = 2}));
  });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(report.findings, IsEmpty());
  EXPECT_THAT(report.ranks, Each(Field(&RankReport::gpu_bytes_at_exit, 0)));
  const Expected& alone = expected(layout.tied, layout.hollow);
  EXPECT_LT(distance(weights_of(report).slice(0, 0, alone.weights.numel()), alone.weights), 1e-10);
  EXPECT_NEAR(report.metrics.at("first_logit"), alone.first_logit, 1e-10);
}

LOCKSTEP_GPU_TEST(Llama, TrainsOnEachKindOfMeshOfFourGpus, /*gpus=*/4) {
  for (const Layout& layout : {Layout{.shard = 2, .tensor = 2, .recompute = Recompute::kFull},
                               {.replicate = 2, .pipeline = 2},
                               {.shard = 2, .pipeline = 2, .recompute = Recompute::kSelective}}) {
    expect_as_by_hand(layout, layout.strategy(), default_mode());
  }
}

class EveryMesh : public TestWithParam<Layout> {};

TEST_P(EveryMesh, ReachesTheWeightsOfOneProcess) {
  expect_as_by_hand(GetParam(), GetParam().strategy(), RunMode::kSim);
}

INSTANTIATE_TEST_SUITE_P(, EveryMesh, ValuesIn(layouts_of_eight()),
                         [](const auto& each) { return each.param.label(); });

TEST(Llama, IsRecomputedAndCountsTokensUnderEveryOtherStrategy) {
  for (const Recompute how : {Recompute::kFull, Recompute::kSelective}) {
    const Layout two{.replicate = 2, .recompute = how};
    expect_as_by_hand({.recompute = how}, {.name = "single"}, RunMode::kSim);
    expect_as_by_hand(two, {.name = "ddp"}, RunMode::kSim);
    expect_as_by_hand(two, {.name = "ddp", .find_unused_parameters = true}, RunMode::kSim);
    expect_as_by_hand(
        two, {.name = "zero", .join_uneven_inputs = true, .stage = 3, .gather_at_end = true},
        RunMode::kSim);
    expect_as_by_hand({.tensor = 3, .recompute = how}, {.name = "dp"}, RunMode::kSim);
  }
}

TEST(Llama, ResumesOnAnotherMeshAndStaysDividedIfItWasBuiltWithoutStorage) {
  const ScratchFolder folder;
  const auto on = [&](const Layout& layout,
                      const std::function<void(Language&, TrainerOptions)>& body) {
    return run({.gpus_per_node = layout.devices(), .working_directory = folder.path()}, [&] {
      TrainerOptions options = options_of(layout.strategy());
      options.strategy.options.gather_at_end.reset();
      body(*build(small(true), true), options);
    });
  };
  const Report first = on({.shard = 2, .tensor = 2, .pipeline = 2}, [](auto& model, auto options) {
    options.max_steps = 1;
    Trainer trainer(options);
    trainer.fit(model, loader_for(2));
    trainer.save_checkpoint("one.ckpt");
    EXPECT_THAT([&] { model.parameters()[1].sum(); }, Refuses<Error>("q_proj", "gather_at_end"));
  });
  ASSERT_THAT(first, Completed());
  const Report second = on({.shard = 3, .pipeline = 2, .stage = 1}, [](auto& model, auto options) {
    Trainer(options).fit(model, {.train_dataloader = loader_for(3), .ckpt_path = "one.ckpt"});
    options.strategy.options = Layout{.shard = 3, .tensor = 2}.strategy();
    Trainer(options).validate(model, DataLoader(texts(7)));
    EXPECT_LT(distance(flat(model.parameters()), expected(true, true).weights), 1e-10);
  });
  EXPECT_THAT(second, Completed());
}

TEST(Fabric, TrainsSavesAndLoadsInALoopOfOnesOwn) {
  const Expected& alone = expected(/*tied=*/true, /*hollow=*/false);
  const ScratchFolder folder;
  const auto step = [&](const StrategyOptions& strategy, int devices, int64_t first, int64_t end,
                        CheckpointFormat format) {
    return run({.gpus_per_node = devices, .working_directory = folder.path()}, [&] {
      llama::ForCausalLM net = build(small(true), false)->net;
      Fabric fabric({.strategy = strategy, .precision = 64});
      fabric.setup(net);
      const auto adam = llama::make_adamw(*net, 0.01);
      fabric.setup(adam);
      if (first > 0) EXPECT_EQ(fabric.load("saved").get<int64_t>("batches"), first);
      const Communicator& data = fabric.data_communicator();
      for (int64_t i = first; i < end; ++i) {
        const Batch own = texts(kBatches * kGlobalBatch).map([&](const at::Tensor& all) {
          return all.chunk(kBatches)[i].chunk(data.world_size())[data.rank()];
        });
        const auto loss = [&](const Batch& part) {
          fabric.count_tokens(tokens_of(part));
          return loss_of(net, part);
        };
        fabric.forward_backward(own, loss, {.accumulate = i + 1 < end});
      }
      EXPECT_GT(fabric.clip_gradients(*adam, kClip).item<double>(), kClip);
      EXPECT_TRUE(fabric.step(*adam));
      State extras;
      extras.set("batches", end);
      if (first == 0) fabric.save("saved", extras, format);
      fabric.release();
    });
  };
  const StrategyOptions mesh = Layout{.shard = 2, .tensor = 2, .pipeline = 2}.strategy();
  const StrategyOptions ddp{.name = "ddp"};
  for (const bool from_mesh : {true, false}) {
    const auto format = from_mesh ? CheckpointFormat::kSharded : CheckpointFormat::kSingle;
    std::filesystem::remove_all(folder.path() / "saved");
    ASSERT_THAT(step(from_mesh ? mesh : ddp, 8, 0, 2, format), Completed());
    const Report report = step(from_mesh ? ddp : mesh, 8, 2, 3, format);
    ASSERT_THAT(report,
                AllOf(Completed(), HasEqualReplicas(), Field(&Report::findings, IsEmpty())));
    EXPECT_LT(distance(weights_of(report).slice(0, 0, alone.weights.numel()), alone.weights),
              1e-10);
  }
}

TEST(Llama, HasOnlyNarrowWholeParametersUnderMixedPrecisionAndLearns) {
  struct Watched : Language {
    using Language::Language;
    at::Tensor training_step(const Batch& batch, int64_t index) override {
      for (const at::Tensor& each : parameters()) {
        if (each.is_contiguous()) EXPECT_EQ(each.itemsize(), 2);
      }
      for (const at::Tensor& each : parameters_of(optimizer()))
        EXPECT_EQ(each.scalar_type(), at::kFloat);
      return Language::training_step(batch, index);
    }
    void on_train_batch_end(const at::Tensor& loss, const Batch&, int64_t) override {
      losses.push_back(loss.item<double>());
    }
    std::vector<double> losses;
  };
  for (const auto& [layout, precision] :
       {std::pair(Layout{.shard = 2, .tensor = 2, .pipeline = 2}, "bf16-mixed"),
        {{.shard = 2, .pipeline = 2, .stage = 1}, "16-mixed"},
        {{.replicate = 2, .stage = 2}, "bf16-mixed"}}) {
    const Report report = run({.gpus_per_node = layout.devices()}, [&] {
      llama::Config config = small(true);
      config.num_layers = 2;
      seed_everything(0);
      Watched model(config);
      Trainer(quiet({.strategy = layout.strategy(), .precision = precision, .max_epochs = 15}))
          .fit(model, DataLoader(texts(6), {.batch_size = 3}));
      EXPECT_LT(model.losses.back(), 0.8 * model.losses.front());
      EXPECT_EQ(model.parameters()[0].scalar_type(), at::kFloat);
    });
    EXPECT_THAT(report,
                AllOf(Completed(), HasEqualReplicas(), Field(&Report::findings, IsEmpty())));
  }
}

llama::Config wide() {
  return {.vocab_size = 16, .hidden_size = 128, .intermediate_size = 384, .num_layers = 16};
}

int64_t peak_gpu_bytes(const llama::Config& config, const Layout& layout, int64_t rows,
                       int64_t microbatches = 1) {
  const Report report = run({.mode = RunMode::kSim, .gpus_per_node = layout.devices()}, [&] {
    const auto model = build(config, true);
    recompute(*model->net->model->layers, layout.recompute);
    StrategyOptions strategy = layout.strategy();
    strategy.microbatches = microbatches;
    Trainer(quiet({.strategy = strategy, .max_steps = 2}))
        .fit(*model, DataLoader(texts(2 * rows * layout.shard, 16), {.batch_size = rows}));
  });
  EXPECT_THAT(report, Completed());
  return std::ranges::max(report.ranks, {}, &RankReport::peak_gpu_bytes).peak_gpu_bytes;
}

TEST(Memory, OfEightShardsIsAnEighthOfTheStateAndTwoBlocks) {
  const double block = 4 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 384 + 2 * 128);
  const double state = 4 * 16 * block / 8;  // Weights, gradients and two moments.
  const auto peak = static_cast<double>(peak_gpu_bytes(wide(), {.shard = 8}, 1));
  std::cout << "Peak over the arithmetic, without activations: " << peak / (state + 2 * block)
            << '\n';
  EXPECT_THAT(peak, AllOf(Gt(state), Lt(1.15 * (state + 2 * block))));
}

TEST(Memory, OfAStageDoesNotGrowWithTheMicrobatchesAndFallsWithRecomputation) {
  const llama::Config config = small(false);
  const auto peak = [&](int64_t microbatches, Recompute how = Recompute::kNone) {
    return static_cast<double>(
        peak_gpu_bytes(config, {.pipeline = 4, .recompute = how}, 32 * microbatches, microbatches));
  };
  const double four = peak(4);
  EXPECT_GT(four, 1.5 * peak(2));
  EXPECT_LT(peak(12), 1.1 * four);
  EXPECT_THAT(peak(4, Recompute::kSelective), AllOf(Lt(0.7 * four), Gt(peak(4, Recompute::kFull))));
}

TEST(Memory, OfTheHostNeverHoldsAThirdOfAModelWithoutStorage) {
  struct Counter : c10::MemoryReportingInfoBase {
    bool memoryProfilingEnabled() const override { return true; }
    void reportMemoryUsage(void*, int64_t bytes, size_t, size_t, c10::Device) override {
      peak = std::max(peak, now += bytes);
    }
    int64_t now = 0;
    int64_t peak = 0;
  };
  const Report report = run({.mode = RunMode::kSim}, [] {
    const auto counter = std::make_shared<Counter>();
    const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, counter);
    const auto model = build(wide(), true);
    Trainer(quiet({.devices = 8, .strategy = "mesh"})).validate(*model, DataLoader(texts(8, 16)));
    int64_t bytes = 0;
    for (const at::Tensor& each : model->parameters()) bytes += static_cast<int64_t>(each.nbytes());
    EXPECT_THAT(counter->peak, AllOf(Gt(bytes / 9), Lt(bytes / 3)));
  });
  EXPECT_THAT(report, Completed());
}

TEST(Mesh, ThatCannotWorkIsRefusedOnEveryRankWithBothNumbers) {
  const auto expect_refusal = [](const StrategyOptions& strategy, const auto&... words) {
    const Report report = run({.gpus_per_node = 8}, [&] {
      llama::Config config = small(true);
      config.num_layers = 3;
      config.num_kv_heads = 2;
      Language model(config);
      EXPECT_THAT([&] { Trainer(quiet({.strategy = strategy})).fit(model, loader_for(1)); },
                  Refuses(words...));
    });
    EXPECT_THAT(report, Completed());
  };
  expect_refusal({.name = "mesh", .shard = 3, .tensor = 2}, "is 6", "8 devices");
  expect_refusal({.name = "mesh", .tensor = 3}, "is 3", "8 devices");
  expect_refusal({.name = "mesh", .pipeline = 4}, "4 devices", "3 layers");
  expect_refusal({.name = "mesh", .tensor = 4}, "k_proj has 2 heads", "4 tensor ranks");
  expect_refusal({.name = "mesh", .tensor = 0}, "tensor is 0");
  expect_refusal({.name = "ddp", .tensor = 2}, "tensor is an option of mesh");
}

}  // namespace
}  // namespace lockstep::test
