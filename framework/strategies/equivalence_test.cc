// Every strategy against a plain LibTorch loop in one process, and against every other.

#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

struct Layout {
  std::string label;
  StrategyOptions strategy;
  int nodes = 1;
  int devices = 1;
  int shards = 1;  ///< How many ranks divide the data.
  bool zero_redundancy = false;
};

std::vector<Layout> layouts() {
  std::vector<Layout> all{{"single", {.name = "single"}}};
  for (int n = 1; n <= 4; ++n) {
    const auto add = [&](const std::string& label, StrategyOptions strategy, int shards) {
      strategy.bucket_cap_mb = 1e-4;
      all.push_back({label + "_" + std::to_string(n), strategy, 1, n, shards});
    };
    for (const char* name :
         {"ddp", "ddp_spawn", "ddp_cpu", "ddp_sharded", "ddp_sharded_spawn", "deepspeed"}) {
      add(name, {.name = name}, n);
    }
    for (const int stage : {1, 2, 3})
      add("zero" + std::to_string(stage), {.name = "zero", .stage = stage}, n);
    add("dp", {.name = "dp"}, 1);
    add("pipeline", {.name = "pipeline", .microbatches = 5}, 1);
    add("zero_redundancy", {.name = "ddp"}, n);
    all.back().zero_redundancy = true;
  }
  all.push_back({"ddp2_1x3", {.name = "ddp2"}, 1, 3, 1});
  all.push_back({"ddp2_2x2", {.name = "ddp2"}, 2, 2, 2});
  all.push_back({"ddp2_3x1", {.name = "ddp2"}, 3, 1, 3});
  all.push_back({"ddp_spawn_2x2", {.name = "ddp_spawn"}, 2, 2, 4});
  all.push_back({"two_pipelines", {.name = "pipeline", .balance = {1, 4}}, 1, 4, 2});
  all.push_back({"gloo_pipeline", {.name = "pipeline", .backend = "gloo"}, 2, 1, 1});
  return all;
}

constexpr int64_t kGlobalBatch = 12;
constexpr int64_t kEpochs = 2;
constexpr double kClip = 0.3;

Batch data() { return random_data({.samples = 5 * kGlobalBatch, .inputs = 5, .outputs = 3}); }

struct Net : ToyModel {
  explicit Net(bool sharded = false)
      : ToyModel(Sequential(nn::Linear(5, 7), nn::ReLU(nn::ReLUOptions(true)),
                            nn::LayerNorm(std::vector<int64_t>{7}), nn::Tanh(), nn::Linear(7, 3))),
        zero_redundancy(sharded) {}
  std::shared_ptr<Module> replicate() const override { return std::make_shared<Net>(); }
  Optimizers configure_optimizers() override {
    OptimizerPtr adam = std::make_shared<torch::optim::AdamW>(parameters(), 0.05);
    if (zero_redundancy)
      adam = std::make_shared<ZeroRedundancyOptimizer>(adam, job().communicator());
    return {adam, std::make_shared<StepLR>(adam, StepLROptions{.gamma = 0.5})};
  }
  bool zero_redundancy;
};

/// Two epochs of five batches, two to a step, without the Trainer.
const Net& by_hand() {
  static const Net* const trained = [] {
    torch::manual_seed(7);
    auto* model = new Net;
    model->to(at::kDouble);
    torch::optim::AdamW adam(model->parameters(), 0.05);
    for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
      for (int64_t i = 0; i < 5; ++i) {
        const auto rows = [&](const at::Tensor& all) {
          return all.narrow(0, i * kGlobalBatch, kGlobalBatch).to(at::kDouble);
        };
        (model->loss(data().map(rows)) / 2).backward();
        if (i % 2 == 0 && i < 4) continue;
        nn::utils::clip_grad_norm_(model->parameters(), kClip);
        adam.step();
        adam.zero_grad();
      }
      adam.param_groups()[0].options().set_lr(0.025);
    }
    return model;
  }();
  return *trained;
}

TrainerOptions options_of(const Layout& layout) {
  return quiet({.devices = layout.devices,
                .num_nodes = layout.nodes,
                .strategy = layout.strategy,
                .precision = 64,
                .max_epochs = kEpochs,
                .accumulate_grad_batches = 2,
                .gradient_clip_val = kClip});
}

DataLoader loader_of(const Layout& layout) {
  return DataLoader(data(), {.batch_size = kGlobalBatch / layout.shards});
}

Report run_on(const Layout& layout, const std::function<void(Net&)>& body,
              const std::filesystem::path& folder = {}) {
  return run({.nodes = layout.nodes, .gpus_per_node = 4, .working_directory = folder}, [&] {
    seed_everything(7);
    Net model(layout.zero_redundancy);
    body(model);
  });
}

class EveryStrategy : public TestWithParam<Layout> {};

TEST_P(EveryStrategy, TrainsEvaluatesAndPredictsAsOneProcessDoes) {
  const Layout& layout = GetParam();
  const Net& expected = by_hand();
  // Seven samples in batches of three leave ranks with different numbers of batches.
  const Batch held_out = DoublePrecision().convert_batch(
      random_data({.samples = 7, .inputs = 5, .outputs = 3, .seed = 1}));
  const DataLoader uneven(held_out, {.batch_size = 3});
  int checked = 0;
  const Report report = run_on(layout, [&](Net& model) {
    Trainer trainer(options_of(layout));
    trainer.fit(model, loader_of(layout), uneven);
    EXPECT_LT(distance(flat(model.parameters()), flat(expected.parameters())), 1e-10);
    const auto loss = expected.loss(held_out).item<double>();
    EXPECT_NEAR(trainer.callback_metrics().at("val_loss"), loss, 1e-10);
    EXPECT_NEAR(trainer.test(model, uneven).at("test_loss"), loss, 1e-10);
    EXPECT_LT(distance(trainer.predict(model, uneven)["output"],
                       expected.net().forward(held_out["inputs"])),
              1e-10);
    ++checked;
  });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_GT(checked, 0);
  EXPECT_THAT(report.findings, IsEmpty());
  EXPECT_THAT(report.ranks,
              Each(AllOf(Field(&RankReport::steps, 6), Field(&RankReport::gpu_bytes_at_exit, 0))));
}

TEST_P(EveryStrategy, SavesWhatAnotherResumesAndResumesWhatAnotherSaved) {
  const std::vector<Layout> all = layouts();
  const Layout& first = GetParam();
  // A fixed stride through the list, so that each layout is second exactly once.
  const size_t place = std::ranges::find(all, first.label, &Layout::label) - all.begin();
  const Layout& second = all[(place + 19) % all.size()];
  SCOPED_TRACE(second.label);
  const ScratchFolder folder;
  const Report stopped = run_on(
      first,
      [&](Net& model) {
        TrainerOptions options = options_of(first);
        options.max_steps = 4;
        options.callbacks = {
            callback({.on_train_end = [](Job& job) { job.save_checkpoint("during.ckpt"); }})};
        Trainer trainer(options);
        trainer.fit(model, loader_of(first));
        trainer.save_checkpoint("after.ckpt");
      },
      folder.path());
  ASSERT_THAT(stopped, Completed());

  for (const char* name : {"during.ckpt", "after.ckpt"}) {
    const Report resumed = run_on(
        second,
        [&](Net& model) {
          Trainer(options_of(second))
              .fit(model, {.train_dataloader = loader_of(second), .ckpt_path = name});
        },
        folder.path());
    ASSERT_THAT(resumed, Completed());
    EXPECT_THAT(resumed.findings, IsEmpty());
    EXPECT_LT(distance(weights_of(resumed), flat(by_hand().parameters())), 1e-10) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(, EveryStrategy, ValuesIn(layouts()),
                         [](const auto& each) { return each.param.label; });

/// Each strategy on two GPUs, and the layouts that need more.
std::vector<Layout> small_layouts() {
  std::vector<Layout> few = layouts();
  std::erase_if(few, [](const Layout& each) {
    const std::set<std::string> others{"single", "zero3_3", "ddp2_2x2", "two_pipelines"};
    return each.nodes * each.devices != 2 && !others.contains(each.label);
  });
  return few;
}

/// Stops, saves, and resumes in the same processes.
void expect_training_by_hand(const Layout& layout, const RunOptions& cluster) {
  const Report report = run(cluster, [&] {
    // Not before the run: seeding starts CUDA, after which a process cannot fork.
    const at::Tensor expected = flat(by_hand().parameters());
    seed_everything(7);
    Net model(layout.zero_redundancy);
    TrainerOptions stopping = options_of(layout);
    stopping.max_steps = 4;
    stopping.callbacks = {
        callback({.on_train_end = [](Job& job) { job.save_checkpoint("stopped.ckpt"); }})};
    Trainer(stopping).fit(model, loader_of(layout));
    Net resumed(layout.zero_redundancy);
    Trainer(options_of(layout))
        .fit(resumed, {.train_dataloader = loader_of(layout), .ckpt_path = "stopped.ckpt"});
    EXPECT_LT(distance(flat(resumed.parameters()), expected), 1e-9);
  });
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(report.ranks,
              Each(AllOf(Field(&RankReport::steps, 6), Field(&RankReport::gpu_bytes_at_exit, 0))));
}

class SmallLayout : public TestWithParam<std::tuple<RunMode, Layout>> {};

TEST_P(SmallLayout, TrainsAndResumesAsOneProcessDoes) {
  const auto& [mode, layout] = GetParam();
  if (mode == RunMode::kGpu)
    LOCKSTEP_SKIP_UNLESS({.min_gpus = layout.nodes * layout.devices, .backend = "nccl"});
  expect_training_by_hand(layout,
                          {.mode = mode, .nodes = layout.nodes, .gpus_per_node = layout.devices});
}

std::string label_of(const TestParamInfo<SmallLayout::ParamType>& each) {
  return std::get<Layout>(each.param).label;
}

INSTANTIATE_TEST_SUITE_P(Processes, SmallLayout,
                         Combine(Values(RunMode::kProcess), ValuesIn(small_layouts())), label_of);
INSTANTIATE_TEST_SUITE_P(Gpu, SmallLayout,
                         Combine(Values(RunMode::kGpu),
                                 ValuesIn(is_standalone() ? small_layouts()
                                                          : std::vector<Layout>())),
                         label_of);

// Under Gloo, since the simulator's NCCL refuses two ranks on one GPU.
TEST(SharedGpu, EveryStrategyTrainsOnOne) {
  by_hand();
  for (Layout layout : small_layouts()) {
    SCOPED_TRACE(layout.label);
    if (layout.strategy.name != "single" && layout.strategy.name != "dp")
      layout.strategy.backend = "gloo";
    expect_training_by_hand(
        layout, {.nodes = layout.nodes, .gpus_per_node = 1, .env = {{"LOCKSTEP_SHARE_GPU", "4"}}});
  }
}

StrategyOptions zero(int stage) { return {.name = "zero", .stage = stage}; }

TEST(EveryShardedStrategy, LearnsUnderMixedPrecision) {
  for (const StrategyOptions& strategy :
       {zero(1), zero(2), zero(3), StrategyOptions{.name = "dp"}}) {
    for (const char* precision : {"16-mixed", "bf16-mixed"}) {
      const Report report = run({.gpus_per_node = 3}, [&] {
        seed_everything(0);
        ToyModel model;
        Trainer trainer(quiet({.strategy = strategy,
                               .precision = precision,
                               .max_epochs = 8,
                               .gradient_clip_val = 2}));
        const double before = trainer.test(model).at("test_loss");
        trainer.fit(model, random_loader(96, {.batch_size = 8}));
        EXPECT_LT(trainer.test(model).at("test_loss"), before / 3);
      });
      EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas())) << precision;
    }
  }
}

// Rank 0 has five batches, rank 1 two, and rank 2 none. Only rank 0 ever uses the second net, and
// nobody the third.
TEST(EveryShardedStrategy, JoinsUnevenInputsAndUnusedParametersAsDdpDoes) {
  const auto fit = [](StrategyOptions strategy) {
    strategy.find_unused_parameters = strategy.join_uneven_inputs = true;
    return run({.gpus_per_node = 3}, [&] {
      seed_everything(0);
      Scripted model;
      const auto second =
          model.register_module("second", std::make_shared<Sequential>(nn::Linear(32, 2)));
      model.register_module("third", nn::Linear(3, 3));
      model.configure = [&] { return Optimizers(torch::optim::AdamW(model.parameters(), 0.05)); };
      model.train = [&](const Batch& batch, int64_t index) {
        const bool both = model.job().is_global_zero() && index % 3 == 0;
        return both ? model.loss(batch) + second->forward(batch["inputs"]).square().mean()
                    : model.loss(batch);
      };
      const Stream stream = [](const Shard& shard) {
        return [left = std::array{5, 2, 0}[shard.rank],
                seed = 10U * shard.rank]() mutable -> std::optional<Batch> {
          return left-- > 0 ? std::optional(random_data({.samples = 2, .seed = ++seed}))
                            : std::nullopt;
        };
      };
      Trainer(quiet({.strategy = strategy,
                     .precision = 64,
                     .max_epochs = 2,
                     .accumulate_grad_batches = 2}))
          .fit(model, DataLoader(stream));
    });
  };
  const Report plain = fit({.name = "ddp"});
  ASSERT_THAT(plain, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_THAT(plain.ranks, Each(Field(&RankReport::steps, 6)));
  for (const int stage : {1, 2, 3}) {
    const Report sharded = fit(zero(stage));
    ASSERT_THAT(sharded, Completed()) << stage;
    EXPECT_LT(distance(weights_of(sharded), weights_of(plain)), 1e-10) << stage;
  }
}

/// A generator and a discriminator, each with its own optimizer and backward pass.
TEST(EveryShardedStrategy, TrainsAGanOrNamesTheHalfThatABackwardPassMissed) {
  const auto fit = [](const StrategyOptions& strategy, int devices) {
    return run({.gpus_per_node = 2}, [&] {
      seed_everything(0);
      Scripted model(Sequential(nn::Linear(2, 1)));
      const auto generator =
          model.register_module("generator", std::make_shared<Sequential>(nn::Linear(32, 2)));
      model.automatic_optimization = false;
      model.configure = [&] {
        return Optimizers{std::make_shared<torch::optim::SGD>(model.net().parameters(), 0.1),
                          std::make_shared<torch::optim::Adagrad>(generator->parameters(), 0.1)};
      };
      model.train = [&](const Batch& batch, int64_t /*index*/) {
        for (const size_t side : {0, 1}) {
          const at::Tensor fake = generator->forward(batch["inputs"]);
          model.optimizer(side).zero_grad();
          model.manual_backward(
              (model.net().forward(side == 0 ? fake.detach() : fake) - static_cast<int>(side))
                  .square()
                  .mean());
          model.manual_step(model.optimizer(side));
        }
        return at::Tensor();
      };
      Trainer(quiet({.devices = devices, .strategy = strategy, .precision = 64, .max_epochs = 1}))
          .fit(model, random_loader(12, {.batch_size = 4 / devices}));
    });
  };
  const Report alone = fit({.name = "single"}, 1);
  for (StrategyOptions strategy : {StrategyOptions{.name = "ddp"}, zero(1), zero(2), zero(3)}) {
    EXPECT_THAT(fit(strategy, 2),
                EndedIn(Outcome::kCrashed,
                        Says("generator.0.weight, generator.0.bias", "equivalence_test.cc:")));
    strategy.find_unused_parameters = true;
    const Report report = fit(strategy, 2);
    ASSERT_THAT(report, Completed());
    EXPECT_LT(distance(weights_of(report), weights_of(alone)), 1e-10);
  }
}

/// The most that any GPU held, in units of the parameters' size.
double peak_memory(StrategyOptions strategy, int devices) {
  constexpr double kLayerBytes = (256 * 256 + 256) * 4;
  strategy.bucket_cap_mb = kLayerBytes / (1 << 20);
  const Report report = run({.gpus_per_node = 8}, [&] {
    Sequential layers;
    for (int i = 0; i < 16; ++i) layers.push_back(nn::Linear(256, 256));
    Scripted model(layers);
    model.configure = [&] { return Optimizers(torch::optim::Adam(model.parameters())); };
    Trainer(quiet({.devices = devices, .strategy = strategy, .max_steps = 2}))
        .fit(model, DataLoader(random_data({.inputs = 256, .outputs = 256}), {.batch_size = 2}));
  });
  EXPECT_THAT(report, Completed());
  const auto peak = std::ranges::max(report.ranks, {}, &RankReport::peak_gpu_bytes).peak_gpu_bytes;
  const double ratio = static_cast<double>(peak) / (16 * kLayerBytes);
  std::cout << strategy.name << strategy.stage.value_or(0) << " peaks at " << ratio << " P\n";
  return ratio;
}

TEST(GpuMemory, ShardingAndPipeliningSaveIt) {
  EXPECT_THAT(peak_memory({.name = "ddp"}, 8), AllOf(Ge(4), Le(5.2)));
  EXPECT_LE(peak_memory(zero(1), 8), 2.6);
  EXPECT_LE(peak_memory(zero(2), 8), 1.8);
  EXPECT_LE(peak_memory(zero(3), 8), 1.0);
  EXPECT_LE(peak_memory({.name = "pipeline"}, 4), 0.40 * peak_memory({.name = "single"}, 1));
}

}  // namespace
}  // namespace lockstep::test
