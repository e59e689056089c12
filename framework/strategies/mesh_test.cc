// What a mesh does with code that is less regular than a transformer: it is right, or it is told.

#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

struct Carried {
  at::Tensor x;
  std::optional<at::Tensor> penalty;
  int depth = 0;
};

struct Mixer : nn::Module {
  Carried forward(const Carried& in, const at::Tensor& condition, double scale = 1) {
    const at::Tensor x = inner(in.x + condition).tanh() * scale;
    return {outer(x), in.penalty.value_or(x.new_zeros({})) + x.square().mean(), in.depth + 1};
  }
  Unit<nn::Linear> inner = register_module("inner", Unit<nn::Linear>(32, 32));
  nn::Linear outer = register_module("outer", nn::Linear(32, 32));
};

/// Parameters outside units before, between and after them, and a residual that goes around one.
struct Irregular : Scripted {
  Irregular() : Scripted(Sequential()) {
    for (int i = 0; i < 4; ++i) list->push_back(mixers.emplace_back());
    train = [this](const Batch& batch, int64_t) {
      const at::Tensor condition = conditioner(batch["inputs"]);
      Carried state{batch["inputs"]};
      for (Unit<Mixer>& mixer : mixers) {
        const at::Tensor before = state.x;
        state = mixer(state, condition);
        state.x = (state.x + before * gate).relu_();
      }
      const at::Tensor error = at::mse_loss(head(state.x), batch["targets"]);
      log("error", error, {.on_step = true, .on_epoch = true});
      seen->update(batch["targets"].flatten());
      log("seen", *seen);
      return error + *state.penalty / state.depth;
    };
    configure = [this] { return Optimizers(torch::optim::AdamW(parameters(), 0.01)); };
  }
  nn::Linear conditioner = register_module("conditioner", nn::Linear(32, 32));
  at::Tensor gate = register_parameter("gate", torch::full({}, 0.5));
  nn::ModuleList list = register_module("list", nn::ModuleList());
  std::vector<Unit<Mixer>> mixers;
  nn::Linear head = register_module("head", nn::Linear(32, 2));
  std::shared_ptr<metrics::Sum> seen = register_module("seen", std::make_shared<metrics::Sum>());
};

template <typename Model>
Report fit(const StrategyOptions& strategy, int devices,
           const std::function<void(Model&)>& arrange = {}) {
  const int shards = devices / strategy.pipeline.value_or(1) / strategy.tensor.value_or(1);
  return run({.gpus_per_node = devices}, [&] {
    seed_everything(0);
    Model model;
    if (arrange) arrange(model);
    Trainer(
        quiet({.strategy = strategy, .precision = 64, .max_epochs = 1, .gradient_clip_val = 0.5}))
        .fit(model, random_loader(30, {.batch_size = 10 / shards}));
  });
}

StrategyOptions stages(int count) { return {.name = "mesh", .microbatches = 3, .pipeline = count}; }

void expect_same(const Report& report, const Report& alone) {
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas(), Field(&Report::findings, IsEmpty())));
  EXPECT_LT(distance(weights_of(report), weights_of(alone)), 1e-10);
}

TEST(Mesh, TrainsAndLogsNestedUnitsWithStructsAndCodeBetweenThem) {
  const Report alone = fit<Irregular>({.name = "single"}, 1);
  const auto recomputed = [](Irregular& model) {
    recompute(model, Recompute::kSelective);
    recompute(*model.mixers[1]->inner, Recompute::kFull);
  };
  for (const auto& [strategy, devices] :
       {std::pair(stages(4), 4), {stages(2), 4}, {stages(1), 2}}) {
    for (const Report& report :
         {fit<Irregular>(strategy, devices), fit<Irregular>(strategy, devices, recomputed)}) {
      expect_same(report, alone);
      for (const char* key : {"error_epoch", "seen"})
        EXPECT_NEAR(report.metrics.at(key), alone.metrics.at(key), 1e-9) << key;
    }
  }
  EXPECT_NEAR(fit<Irregular>(stages(4), 4).metrics.at("error_step"), alone.metrics.at("error_step"),
              1e-10);
}

struct Chain : Scripted {
  Chain() : Scripted(Sequential(nn::Linear(32, 32), nn::Linear(32, 32))) {
    for (int i = 0; i < 2; ++i) list->push_back(units.emplace_back(32, 32));
    train = [this](const Batch& batch, int64_t) {
      return step(net().forward(batch["inputs"])).mean();
    };
  }
  nn::ModuleList list = register_module("list", nn::ModuleList());
  std::vector<Unit<nn::Linear>> units;
  std::function<at::Tensor(const at::Tensor&)> step;
};

TEST(Pipeline, RefusesByNameWhatWouldNotReachAStage) {
  const auto refusal = [](const std::function<at::Tensor(Chain&, const at::Tensor&)>& step) {
    return fit<Chain>(stages(2), 2, [&](Chain& model) {
      model.step = [&](const at::Tensor& x) { return step(model, x); };
    });
  };
  const auto says = [](const auto&... words) {
    return EndedIn(Outcome::kMisconfigured, Says(words...));
  };
  EXPECT_THAT(refusal([](Chain& m, const auto& x) { return m.units[1](m.units[0](x)) + x; }),
              Completed());
  EXPECT_THAT(
      refusal([](Chain& m, const auto& x) { return m.units[1](m.units[0](x.tanh())) + (x > 0); }),
      says("The loss", "net.1", "earlier pipeline stage"));
  EXPECT_THAT(
      refusal([](Chain& m, const at::Tensor& x) { return m.units[0](x * x.sum().item<double>()); }),
      says("reads a number", "net.1"));
  EXPECT_THAT(refusal([](Chain& m, const auto& x) { return m.net().forward(m.units[0](x)); }),
              says("calls net.0", "after list.0"));
  EXPECT_THAT(refusal([](Chain&, const auto& x) { return x; }),
              says("without calling a unit of pipeline stage 1"));
  EXPECT_THAT(
      refusal([](Chain& m, const auto& x) { return m.units[0](x).mm(m.net().parameters()[0]); }),
      says("uses net.0.weight outside its unit's forward pass"));
  EXPECT_THAT(fit<Chain>(stages(2), 2, [](Chain& model) { model.automatic_optimization = false; }),
              says("automatic optimization"));
  EXPECT_THAT(fit<Chain>(stages(2), 2,
                         [](Chain& model) { model.register_module("norm", nn::BatchNorm1d(3)); }),
              says("norm keeps running statistics"));
}

TEST(Pipeline, StagesDrawTheSameNoiseAndLeaveAnUnusedParameterAlone) {
  const Report report = fit<Chain>(stages(2), 2, [](Chain& model) {
    model.register_parameter("idle", torch::ones({3}));
    model.configure = [&] { return Optimizers(torch::optim::AdamW(model.parameters(), 0.1)); };
    model.train = [&](const Batch& batch, int64_t) {
      const at::Tensor noise = at::randn_like(batch["inputs"]);
      const at::Tensor x = at::dropout(model.net().forward(noise), 0.5, true) * 0 + noise;
      const at::Tensor y = model.units[0](x);
      EXPECT_TRUE(x.equal(noise));  // Only the second stage gets here, with the first one's x.
      return model.units[1](y).mean();
    };
  });
  ASSERT_THAT(report, Completed());
  EXPECT_THAT(
      report.weights[0],
      Pair("idle", Truly([](auto& idle) { return idle.eq(1).all().template item<bool>(); })));
}

TEST(Mesh, JoinsUnevenInputsAndCountsTokensAsOneProcessDoes) {
  const auto train = [](StrategyOptions strategy, int devices) {
    strategy.join_uneven_inputs = devices > 1;
    return run({.gpus_per_node = devices}, [&] {
      seed_everything(0);
      Chain model;
      model.train = [&](const Batch& batch, int64_t) {
        model.count_tokens(batch.size());
        return model.units[1](model.units[0](model.net().forward(batch["inputs"]))).square().mean();
      };
      // The first step has 5 + 1 samples, and the second 2 + 0.
      const Stream stream = [](const Shard& shard) -> BatchSource {
        using Rows = std::deque<std::pair<int64_t, int64_t>>;
        Rows left = shard.world_size == 1 ? Rows{{0, 6}, {6, 8}}
                    : shard.rank == 0     ? Rows{{0, 5}, {6, 8}}
                                          : Rows{{5, 6}};
        return [left]() mutable -> std::optional<Batch> {
          if (left.empty()) return std::nullopt;
          const auto [begin, end] = left.front();
          left.pop_front();
          return random_data({.samples = 8}).map([&](auto& all) {
            return all.slice(0, begin, end);
          });
        };
      };
      Trainer(quiet({.strategy = strategy, .precision = 64, .max_epochs = 1}))
          .fit(model, DataLoader(stream));
    });
  };
  const Report alone = train({.name = "single"}, 1);
  expect_same(train({.name = "ddp"}, 2), alone);
  for (const int stage : {1, 2, 3}) {
    SCOPED_TRACE(stage);
    expect_same(train({.name = "mesh", .stage = stage}, 2), alone);
    expect_same(train({.name = "mesh", .stage = stage, .microbatches = 3, .pipeline = 2}, 4),
                alone);
  }
}

struct Heads : Scripted {
  Heads() : Scripted(Sequential()) {
    train = [this](const Batch& batch, int64_t) {
      const at::Tensor gain = shares ? used_by_all_columns(scale) : scale;
      return at::mse_loss(down(up(batch["inputs"]).tanh() * gain), batch["targets"]);
    };
  }
  SplitLinear up = register_module("up", SplitLinear(nn::LinearOptions(32, 7)));
  at::Tensor scale = register_parameter("scale", torch::ones({1}));
  SplitLinear down =
      register_module("down", SplitLinear(nn::LinearOptions(7, 2), SplitOptions{.rows = true}));
  bool shares = true;
};

TEST(SplitLayers, TakeBiasesAndUnevenFeaturesAndTheChecksNoticeAPartialGradient) {
  const StrategyOptions three{.name = "mesh", .stage = 2, .tensor = 3};
  const Report alone = fit<Heads>({.name = "single"}, 1);
  expect_same(fit<Heads>(three, 3), alone);
  expect_same(fit<Heads>(three, 6), alone);
  EXPECT_THAT(fit<Heads>(three, 3, [](Heads& model) { model.shares = false; }),
              EndedIn(Outcome::kDiverged, HasSubstr("scale differs")));
  EXPECT_THAT(fit<Chain>(three, 3),
              EndedIn(Outcome::kMisconfigured, Says("3 tensor ranks", "0 layers")));
}

/// The last three of six words are padding, and get no probability.
struct PaddedVocabulary : Scripted {
  PaddedVocabulary() : Scripted(Sequential()) {
    head->bias.detach().slice(0, 3).fill_(-1000);
    train = [this](const Batch& batch, int64_t) {
      const at::Tensor logits = head(batch["inputs"]);
      const at::Tensor masked = logits.masked_fill(logits < -500, -INFINITY);
      const at::Tensor words = batch["targets"].argmax(1);
      return splits ? split_cross_entropy(masked, words) : at::cross_entropy_loss(masked, words);
    };
  }
  SplitLinear head = register_module("head", SplitLinear(nn::LinearOptions(32, 6)));
  bool splits = true;
};

TEST(SplitLayers, ARankWhoseWordsAreAllMaskedAddsNothingToTheLoss) {
  expect_same(fit<PaddedVocabulary>({.name = "mesh", .stage = 2, .tensor = 2}, 2),
              fit<PaddedVocabulary>({.name = "single"}, 1,
                                    [](PaddedVocabulary& model) { model.splits = false; }));
}

TEST(Mesh, GivesRanksThatWereNotSeededOneModel) {
  for (const bool hollow : {false, true}) {
    const Report report = run({.gpus_per_node = 8}, [&] {
      const auto make = [] { return std::make_shared<Irregular>(); };
      const auto model = hollow ? without_storage(make) : make();
      StrategyOptions strategy = stages(2);
      strategy.replicate = 2;
      strategy.gather_at_end = true;
      Trainer trainer(quiet({.strategy = strategy, .max_steps = 1}));
      const auto compare = [&] {
        for (const HeldTensor& held : trainer.strategy().held_weights()) {
          const auto sums = trainer.strategy().data_communicator().all_gather(held.values.sum());
          EXPECT_TRUE(sums[0].equal(sums[2]) && sums[1].equal(sums[3])) << held.name;
        }
      };
      model->train = [&, step = model->train](const Batch& batch, int64_t index) {
        compare();
        return step(batch, index);
      };
      trainer.fit(*model, random_loader(4, {.batch_size = 1}));
    });
    EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  }
}

TEST(Sharding, GathersTheNextUnitWhileOneComputes) {
  const Report report = run({.mode = RunMode::kSim, .gpus_per_node = 2}, [] {
    constexpr int64_t kUnitBytes = (256 * 256 + 256) * 4;
    struct Spy : nn::LinearImpl {
      using LinearImpl::LinearImpl;
      // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
      at::Tensor forward(const at::Tensor& x) {
        bytes = current_host().gpu_memory(x.device().index()).allocated_bytes;
        return LinearImpl::forward(x);
      }
      int64_t bytes = 0;
    };
    Sequential layers;
    for (int i = 0; i < 3; ++i) layers.push_back(std::make_shared<Spy>(256, 256));
    Scripted model(layers);
    Trainer(quiet({.strategy = "mesh", .max_steps = 1}))
        .fit(model, DataLoader(random_data({.inputs = 256, .outputs = 256})));
    const auto whole_units = [&](size_t i) {
      return (model.net()[i].as<Spy>()->bytes - 3 * kUnitBytes / 2) / kUnitBytes;
    };
    EXPECT_THAT((std::array{whole_units(0), whole_units(1), whole_units(2)}), ElementsAre(2, 2, 1));
  });
  EXPECT_THAT(report, Completed());
}

}  // namespace
}  // namespace lockstep::test
