// Sharded checkpoints, and saving in the background.

#include <csignal>

#include "lockstep/framework/checkpoint/internal/placed.h"
#include "lockstep/framework/checkpoint/samples/job.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using lockstep::internal::open_saved;

constexpr CheckpointOptions kSharded{.format = CheckpointFormat::kSharded};
constexpr CheckpointOptions kShardedBehind{.format = CheckpointFormat::kSharded,
                                           .background = true};
constexpr CheckpointOptions kSingleBehind{.background = true};

struct Deep : ToyModel {
  explicit Deep(bool divides_optimizer = false)
      : ToyModel(Sequential(nn::Linear(32, 7), nn::Tanh(), nn::Linear(7, 5), nn::Tanh(),
                            nn::Linear(5, 2))),
        zero_redundancy(divides_optimizer) {
    register_buffer("count", at::tensor(7, at::kLong));
    register_buffer("nothing", at::empty({0, 3}));
  }
  Optimizers configure_optimizers() override {
    const auto adam = std::make_shared<torch::optim::Adam>(parameters(), 0.01);
    if (zero_redundancy) return ZeroRedundancyOptimizer(adam, job().communicator());
    return adam;
  }
  bool zero_redundancy;
};

struct Layout {
  int ranks = 3;
  StrategyOptions strategy{.name = "zero", .stage = 3};
  bool zero_redundancy = false;
};

/// Six steps, of 12 samples whatever the layout.
void fit_deep(const Layout& layout, TrainerOptions options, const fs::path& resume = {},
              const fs::path& save = {}) {
  seed_everything(2);
  Deep model(layout.zero_redundancy);
  options.devices = layout.ranks;
  options.strategy = layout.strategy;
  options.precision = 64;
  options.max_epochs = 1;
  Trainer trainer(quiet(options));
  const int shards =
      layout.strategy.name == "pipeline" ? 1 : layout.strategy.shard.value_or(layout.ranks);
  trainer.fit(model, {random_loader(72, {.batch_size = 12 / shards}), {}, resume});
  if (!save.empty()) trainer.save_checkpoint(save);
}

CallbackPtr saving(const std::vector<int64_t>& steps, const fs::path& path = "a.ckpt") {
  return callback({.on_train_batch_end = [=](Job& job) {
    if (std::ranges::count(steps, job.global_step()) > 0) job.save_checkpoint(path);
  }});
}

CallbackPtr every(int64_t steps) {
  return std::make_shared<ModelCheckpoint>(
      ModelCheckpointOptions{.dirpath = "run", .save_last = true, .every_n_train_steps = steps});
}

/// The rank's own disk, with a say before each change.
struct MeddledDisk final : FileSystem, ForwardingHost {
  explicit MeddledDisk(std::function<void(const Path&)> before) : meddle(std::move(before)) {}
  FileSystem& files() const override { return const_cast<MeddledDisk&>(*this); }
  FileSystem& changing(const Path& path) const {
    meddle(path);
    return disk;
  }
  bool exists(const Path& path) override { return disk.exists(path); }
  std::string read(const Path& path) override { return disk.read(path); }
  std::vector<std::string> list(const Path& path) override { return disk.list(path); }
  void create_directories(const Path& path) override { changing(path).create_directories(path); }
  void write(const Path& path, std::string_view text) override { changing(path).write(path, text); }
  void append(const Path& path, std::string_view text) override {
    changing(path).append(path, text);
  }
  void sync(const Path& path) override { disk.sync(path); }
  void rename(const Path& from, const Path& to) override { changing(to).rename(from, to); }
  void remove(const Path& path) override { changing(path).remove(path); }
  void remove_folder(const Path& path) override { changing(path).remove_folder(path); }

  std::function<void(const Path&)> meddle;
  FileSystem& disk = target().files();
  ScopedHost scope{*this};
};

class Sharded : public Test {
 protected:
  Report run_here(const std::function<void()>& program, RunOptions options = {}) const {
    options.working_directory = folder.path();
    return run(options, program);
  }
  int64_t step_of(const std::string& name) const {
    return open_saved(folder.path() / name).contents.get<int64_t>("global_step");
  }

  ScratchFolder folder;
  DiskFileSystem disk{folder.path()};
};

TEST_F(Sharded, ResumesExactlyOnItsOwnLayoutAndCloselyOnEveryOther) {
  const std::vector<Layout> layouts{
      {1, {.name = "single"}},           {2, {.name = "ddp"}},
      {3, {.name = "ddp"}, true},        {2, {.name = "zero", .stage = 1}},
      {4, {.name = "zero", .stage = 2}}, {3, {.name = "zero", .stage = 3}},
      {3, {.name = "pipeline"}},         {4, {.name = "mesh", .shard = 2, .pipeline = 2}}};
  const RunOptions gpus{.gpus_per_node = 4};
  for (const Layout& from : layouts) {
    const Report whole = run_here(
        [&] { fit_deep(from, {.callbacks = {saving({3})}, .checkpoint = kShardedBehind}); }, gpus);
    ASSERT_THAT(whole, Completed());
    for (const Layout& to : layouts) {
      SCOPED_TRACE(fmt::format("from {} to {}", &from - layouts.data(), &to - layouts.data()));
      const Report resumed = run_here([&] { fit_deep(to, {}, "a.ckpt"); }, gpus);
      ASSERT_THAT(resumed, Completed());
      EXPECT_THAT(resumed.rank(0).output, HasSubstr("at step 3"));
      EXPECT_LE(distance(weights_of(resumed), weights_of(whole)), &from == &to ? 0 : 1e-12);
    }
  }
}

TEST_F(Sharded, GivesEachStageOrOwnerWhatItsOptimizerHasSavedOfItsOwn) {
  /// Its steps shrink with the sum of the gradients that this rank has seen.
  struct Summing : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure /*closure*/) override {
      for (const at::Tensor& each : param_groups()[0].params()) {
        if (!each.grad().defined()) continue;
        sum += each.grad().abs().sum();
        each.detach().sub_(each.grad() / sum);
      }
      return {};
    }
    void save(torch::serialize::OutputArchive& archive) const override {
      archive.write("sum", sum);
    }
    void load(torch::serialize::InputArchive& archive) override { archive.read("sum", sum); }
    at::Tensor sum = at::ones({});
  };
  for (const StrategyOptions& strategy :
       {StrategyOptions{.name = "ddp"}, {.name = "mesh", .replicate = 2, .pipeline = 2}}) {
    const auto fit = [&](const fs::path& resume) {
      seed_everything(2);
      Scripted model(Sequential(nn::Linear(32, 7), nn::Linear(7, 2)));
      model.configure = [&]() -> Optimizers {
        const auto own = std::make_shared<Summing>(model.parameters(), 1.0);
        if (strategy.name == "ddp") return ZeroRedundancyOptimizer(own, model.job().communicator());
        return own;
      };
      Trainer(quiet({.devices = 4,
                     .strategy = strategy,
                     .max_steps = 4,
                     .callbacks = {saving({2})},
                     .checkpoint = kSharded}))
          .fit(model, {.ckpt_path = resume});
    };
    const Report whole = run_here([&] { fit({}); });
    const Report resumed = run_here([&] { fit("a.ckpt"); });
    ASSERT_THAT(resumed, AllOf(Completed(), HasEqualReplicas()));
    EXPECT_TRUE(weights_of(resumed).equal(weights_of(whole))) << strategy.name;
  }
}

TEST_F(Sharded, IsSavedAfterFitAndFromSpawnedWorkersToo) {
  const Report whole = run_here([] { fit_deep({}, {}); });
  for (const Layout& layout : {Layout(),
                               {2, {.name = "ddp_spawn"}},
                               {3, {.name = "pipeline"}},
                               {3, {.name = "ddp"}, true}}) {
    SCOPED_TRACE(layout.strategy.name);
    ASSERT_THAT(run_here([&] {
                  fit_deep(layout, {.max_steps = 2, .checkpoint = kShardedBehind}, {}, "a.ckpt/");
                }),
                Completed());
    const Report resumed = run_here([] { fit_deep({}, {}, "a.ckpt"); });
    ASSERT_THAT(resumed, Completed());
    EXPECT_LT(distance(weights_of(resumed), weights_of(whole)), 1e-12);
    EXPECT_THAT(disk.list("."), ElementsAre("a.ckpt"));
  }
}

TEST_F(Sharded, KeepsAWholeCheckpointWhicheverRankIsKilledAtWhicheverChange) {
  const Layout layout{2};
  const auto old_one = [&](const CheckpointOptions& options) {
    return run_here([&] { fit_deep(layout, {.callbacks = {saving({1})}, .checkpoint = options}); });
  };
  const Report whole = old_one(kSharded);
  std::set<int64_t> steps_found;
  for (const auto& [before, options] : {std::pair{kSharded, kShardedBehind},
                                        {CheckpointOptions(), kSharded},
                                        {kSharded, kSingleBehind}}) {
    for (int changes = 0, killed = 1; killed > 0; ++changes) {
      killed = 0;
      for (const int victim : {0, 1}) {
        SCOPED_TRACE(fmt::format("rank {} at change {}", victim, changes));
        ASSERT_THAT(old_one(before), Completed());  // Over whatever the last kill has left.
        const auto program = [&] {
          int left = -1;
          const MeddledDisk meddled([&](const fs::path&) {
            if (left-- == 0) raise_signal(SIGKILL);
          });
          const auto arm = callback({.on_train_start = [&](Job& job) {
            if (job.global_rank() == victim) left = changes;
          }});
          fit_deep(layout,
                   {.max_steps = 3, .callbacks = {arm, saving({2})}, .checkpoint = options});
        };
        const Report report = run_here(program, {.mode = RunMode::kSim, .seed = uint64_t(changes)});
        ASSERT_THAT(report, AnyOf(Completed(), EndedIn(Outcome::kCrashed, Says("SIGKILL"))));
        killed += report.outcome == Outcome::kCompleted ? 0 : 1;
        steps_found.insert(step_of("a.ckpt"));
        const Report resumed = run_here([&] { fit_deep(layout, {}, "a.ckpt"); });
        ASSERT_THAT(resumed, Completed());
        EXPECT_TRUE(weights_of(resumed).equal(weights_of(whole)));
      }
    }
  }
  EXPECT_THAT(steps_found, ElementsAre(1, 2));
}

TEST_F(Sharded, CountsAsLastWhileItMakesWayForAnother) {
  run_here(
      [] { fit_deep({}, {.callbacks = {saving({4}, "run/last.ckpt")}, .checkpoint = kSharded}); });
  disk.rename("run/last.ckpt", "run/last.ckpt.previous");
  write_atomically(disk, "run/epoch=0-step=5.ckpt.unfinished/shard-00001.receipt", "");
  const Report resumed =
      run_here([] { fit_deep({}, {.callbacks = {every(1)}, .checkpoint = kSharded}, "last"); });
  EXPECT_THAT(resumed.rank(0).output, HasSubstr("run/last.ckpt at step 4"));
  EXPECT_THAT(disk.list("run"), ElementsAre("epoch=0-step=6.ckpt", "last.ckpt"));
}

TEST_F(Sharded, WithAMissingCutOrAlteredFileIsRefusedByNameOnEveryRankAndChangesNothing) {
  run_here([] { fit_deep({2}, {.callbacks = {saving({1})}, .checkpoint = kSharded}); });
  const std::vector<std::string> names = disk.list("a.ckpt");
  ASSERT_THAT(names, SizeIs(Ge(5)));
  for (const std::string& name : names) {
    const std::string good = disk.read("a.ckpt/" + name);
    std::vector<std::string> versions{good.substr(0, good.size() - 1), good, good, ""};
    versions[1][name == "index.pt" ? 200 : 20] ^= 1;
    versions[2][name == "index.pt" ? 300 : good.size() - 1] ^= 1;
    for (const std::string& bad : versions) {
      bad.empty() ? disk.remove("a.ckpt/" + name) : disk.write("a.ckpt/" + name, bad);
      EXPECT_THAT(run_here([&] {
                    Deep model;
                    const at::Tensor before = flat(model.parameters());
                    Trainer trainer(quiet({.devices = 3, .strategy = "ddp"}));
                    EXPECT_THAT([&] { trainer.fit(model, {.ckpt_path = "a.ckpt"}); },
                                Refuses<CheckpointError>("a.ckpt", name));
                    EXPECT_TRUE(flat(model.parameters()).equal(before));
                  }),
                  Completed());
    }
    disk.write("a.ckpt/" + name, good);
  }
}

TEST_F(Sharded, LeavesOtherPeoplesFilesAlone) {
  write_atomically(disk, "data/train.csv", "1,2\n");
  for (const CheckpointOptions& options : {kSharded, CheckpointOptions()}) {
    EXPECT_THAT(run_here([&] { fit_deep({}, {.checkpoint = options}, {}, "data"); }).message,
                HasSubstr("data: it is a folder, and not a checkpoint"));
  }
  EXPECT_THAT(disk.list("data"), ElementsAre("train.csv"));
  const auto save = [] { fit_deep({}, {.checkpoint = kSharded}, {}, "a.ckpt"); };
  run_here(save);
  disk.write("a.ckpt/config.json", "{}");
  EXPECT_THAT(run_here(save), Completed());
  EXPECT_EQ(disk.read("a.ckpt/config.json"), "{}");
}

TEST_F(Sharded, OnDisksThatTheRanksDoNotShareIsRefused) {
  struct OwnDisk : ForwardingHost {
    explicit OwnDisk(const fs::path& root) : disk(root / host_name()) {}
    FileSystem& files() const override { return disk; }
    mutable DiskFileSystem disk;
    ScopedHost scope{*this};
  };
  const auto program = [&] {
    const OwnDisk own(folder.path());
    Deep model;
    Trainer trainer(quiet({.strategy = "ddp", .callbacks = {saving({1})}, .checkpoint = kSharded}));
    EXPECT_THAT([&] { trainer.fit(model); }, Refuses<IoError>("rank 1", "all nodes share"));
  };
  EXPECT_THAT(run({.nodes = 2, .launcher = TorchrunLauncher{"--nproc-per-node=1"}}, program),
              Completed());
}

TEST_F(Sharded, CarriesWhatHooksAddAndGivesItsWeightsToAnyModule) {
  struct Hooked : Deep {
    void on_save_checkpoint(State& checkpoint) override {
      checkpoint.set("table", at::arange(3));
      if (with_device) checkpoint.set("device", c10::Device("cuda:1"));
    }
    void on_load_checkpoint(const State& checkpoint) override {
      sum += checkpoint.get<at::Tensor>("table").sum().item<int64_t>();
      if (with_device) sum += checkpoint.get<c10::Device>("device").index();
    }
    bool with_device = false;
    int64_t sum = 0;
  };
  for (const bool with_device : {false, true}) {
    for (const CheckpointOptions& options : {kShardedBehind, kSingleBehind}) {
      const auto program = [&] {
        Hooked model;
        Hooked loaded;
        model.with_device = loaded.with_device = with_device;
        Trainer trainer(quiet({.devices = 2,
                               .strategy = Layout().strategy,
                               .max_steps = 2,
                               .callbacks = {saving({2})},
                               .checkpoint = options}));
        trainer.fit(model);
        load_from_checkpoint(loaded, "a.ckpt");
        EXPECT_TRUE(flat(loaded.parameters()).equal(flat(model.parameters())));
        trainer.test(loaded, {}, "a.ckpt");
        EXPECT_EQ(loaded.sum, with_device ? 8 : 6);
      };
      EXPECT_THAT(run_here(program), Completed());
    }
  }
}

TEST_F(Sharded, IsRefusedToAStrategyThatKnowsOnlyWholeTensorsWhichStillLoads) {
  struct Own : SingleDeviceStrategy {
    State weights() override { return SingleDeviceStrategy::weights(); }
    void load_weights(const State& weights) override {
      names = weights.keys();
      SingleDeviceStrategy::load_weights(weights);
    }
    std::vector<std::string> names;
  };
  ToyModel model;
  const auto own = std::make_shared<Own>();
  Trainer trainer(quiet({.strategy = own, .checkpoint = kSharded}));
  save_weights(model, folder.path() / "a.safetensors");
  trainer.test(model, {}, folder.path() / "a.safetensors");
  EXPECT_THAT(own->names, ElementsAre("net.0.weight", "net.0.bias"));
  EXPECT_THAT([&] { trainer.save_checkpoint(folder.path() / "a.ckpt"); }, Refuses("held_weights"));
}

// Written by tools/checkpoints/write_sample.cc. Never replace it: later releases must resume it.
TEST_F(Sharded, OfVersionOneResumesToTheUninterruptedRunsWeights) {
  const fs::path sample = fs::absolute("framework/checkpoint/samples/v1-sharded.ckpt");
  const Report whole = run({}, [] { samples::fit(/*max_steps=*/{}, {}, {}); });
  const Report resumed = run({}, [&] { samples::fit(/*max_steps=*/{}, sample, {}); });
  ASSERT_THAT(resumed, Completed());
  EXPECT_THAT(resumed.rank(0).output, HasSubstr("at step 5"));
  EXPECT_LT(distance(weights_of(resumed), weights_of(whole)), 1e-6);
}

class Background : public Sharded, public WithParamInterface<CheckpointOptions> {};

TEST_P(Background, TrainingGoesOnWhileTheDiskIsSlowAndFitWaitsForIt) {
  const Report report = run_here(
      [&] {
        const MeddledDisk slow([](const fs::path& path) {
          if (path.extension() == ".partial") current_host().sleep_for(1s);
        });
        const auto watch =
            callback({.on_train_batch_end =
                          [&](Job&) {
                            EXPECT_LT(current_host().now(), 1s);
                            EXPECT_FALSE(disk.exists("run/last.ckpt"));
                          },
                      .on_train_end = [&](Job&) { EXPECT_EQ(step_of("run/last.ckpt"), 4); }});
        fit_deep({}, {.callbacks = {every(4), watch}, .checkpoint = GetParam()});
      },
      {.mode = RunMode::kSim});
  ASSERT_THAT(report, Completed());
  // It has the weights of step 4, though they were written after step 6.
  for (const char* path : {"run/last.ckpt", "run/epoch=0-step=4.ckpt"}) {
    EXPECT_TRUE(weights_of(run_here([&] { fit_deep({}, {}, path); })).equal(weights_of(report)));
  }
}

TEST_P(Background, AnErrorOfTheWriterReachesFitOnEveryRankAndTheOlderCheckpointStays) {
  const bool sharded = GetParam().format == CheckpointFormat::kSharded;
  for (const int64_t failing : {4, 6}) {
    fs::remove_all(folder.path() / "run");
    const Report report = run_here([&] {
      bool is_victim = false;
      const MeddledDisk full([&](const fs::path& path) {
        const bool of_step =
            path.string().find(fmt::format("step={}", failing)) != std::string::npos;
        if (of_step && path.extension() == ".partial" && std::exchange(is_victim, false)) {
          throw IoError("No space left on device.");
        }
      });
      const auto arm = callback({.on_train_start = [&](Job& job) {
        is_victim = job.global_rank() == (sharded ? 1 : 0);
      }});
      const auto saver = std::static_pointer_cast<ModelCheckpoint>(every(2));
      EXPECT_THAT([&] { fit_deep({}, {.callbacks = {arm, saver}, .checkpoint = GetParam()}); },
                  Refuses<IoError>("No space left"));
      EXPECT_EQ(saver->best_model_path(), fmt::format("run/epoch=0-step={}.ckpt", failing - 2));
    });
    EXPECT_THAT(report, Completed());
    EXPECT_THAT(disk.list("run"),
                ElementsAre(fmt::format("epoch=0-step={}.ckpt", failing - 2), "last.ckpt"));
    EXPECT_EQ(step_of("run/last.ckpt"), failing - 2);
  }
}

TEST_P(Background, PreemptionAndKillsOnThreadsAndOnProcessesResumeExactly) {
  const Report whole = run_here([] { fit_deep({2}, {}); });
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    for (const Action& action : {actions::signal(SIGTERM), actions::kill_during_checkpoint()}) {
      const Events events({{.step = 3, .ranks = {0}, .action = action}});
      const Report report = run({.mode = mode, .restarts = 1}, [&] {
        fit_deep({2}, {.callbacks = {every(1), events.callback()}, .checkpoint = GetParam()},
                 "last");
      });
      ASSERT_THAT(report, Completed());
      EXPECT_EQ(report.restarts, 1);
      EXPECT_THAT(report.rank(0).output, HasSubstr("Resuming from"));
      EXPECT_TRUE(weights_of(report).equal(weights_of(whole)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Background, Values(kSingleBehind, kShardedBehind), [](const auto& each) {
  return each.param.format == CheckpointFormat::kSharded ? "sharded" : "single";
});

TEST_F(Sharded, NeedsNoTrainer) {
  namespace inner = lockstep::internal;
  for (const CheckpointOptions& options : {kShardedBehind, kSingleBehind}) {
    Deep saved;
    Deep loaded;
    std::vector<at::Tensor> after_a_step;
    for (Deep* model : {&saved, &loaded}) {
      const auto adam = std::make_shared<torch::optim::Adam>(model->parameters());
      const auto step = [&] {
        adam->zero_grad();
        model->loss(random_data()).backward();
        adam->step();
      };
      SingleDeviceStrategy strategy;
      strategy.place(*model);
      strategy.wrap(Optimizers(adam), {});
      const inner::Placed job{strategy, *model, {adam}};
      inner::CheckpointWriter writer;
      if (model == &saved) {
        step();
        State extras;
        extras.set("step", int64_t{1});
        inner::save_checkpoint(job, extras, {.path = folder.path() / "a"}, options, writer);
      } else {
        EXPECT_THAT(inner::load_checkpoint(job, folder.path() / "a").keys(), ElementsAre("step"));
      }
      step();
      writer.finish();
      after_a_step.push_back(flat(model->parameters()));
    }
    EXPECT_TRUE(after_a_step[0].equal(after_a_step[1]));
  }
}

}  // namespace
}  // namespace lockstep::test
