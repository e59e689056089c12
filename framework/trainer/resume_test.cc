// Checkpoints: resuming exactly, pre-emption, crashes while saving, and files that do not fit.

#include <csignal>
#include <fstream>

#include "lockstep/framework/checkpoint/samples/job.h"
#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

/// Everything that has state: dropout, batch norm, Adam and two schedulers.
struct Stateful : ToyModel {
  Stateful()
      : ToyModel(Sequential(nn::Linear(32, 8), nn::BatchNorm1d(8), nn::Dropout(0.3),
                            nn::Linear(8, 2))) {}
  Optimizers configure_optimizers() override {
    const auto adam = std::make_shared<torch::optim::Adam>(parameters(), 0.05);
    return Optimizers(adam, std::make_shared<StepLR>(adam, StepLROptions{.gamma = 0.5}))
        .add(std::make_shared<ExponentialLR>(adam, ExponentialLROptions{0.9}),
             {.interval = Interval::kStep});
  }
};

// Three epochs of five batches on each of two ranks, which is three steps each.
constexpr int64_t kSteps = 9;

void fit_stateful(TrainerOptions options, const fs::path& resume = {}, const fs::path& save = {}) {
  seed_everything(3);
  Stateful model;
  options.strategy = "ddp";
  options.max_epochs = 3;
  options.accumulate_grad_batches = 2;
  Trainer trainer(quiet(options));
  torch::manual_seed(trainer.global_rank());  // Each rank's dropout is its own.
  trainer.fit(model,
              {random_loader(30, {.batch_size = 3, .shuffle = true}), random_loader(5), resume});
  if (!save.empty()) trainer.save_checkpoint(save);
}

void expect_same_end(const Report& report, const Report& whole) {
  ASSERT_THAT(report, AllOf(Completed(), HasEqualReplicas()));
  EXPECT_EQ(report.rank(0).steps, kSteps);
  EXPECT_TRUE(weights_of(report).equal(weights_of(whole)));
  EXPECT_EQ(report.metrics, whole.metrics);
}

class Resume : public TestWithParam<int> {
 protected:
  Report run_here(const std::function<void()>& program, int restarts = 0) const {
    return run({.gpus_per_node = GetParam(), .restarts = restarts}, program);
  }
  const Report whole = run_here([] { fit_stateful({.devices = 2}); });
};

TEST_P(Resume, AfterStoppingAtAnyStepEndsBitIdentical) {
  for (int64_t step = 0; step <= kSteps; ++step) {
    SCOPED_TRACE(step);
    const ScratchFolder folder;
    const fs::path path = folder.path() / "stopped.ckpt";
    ASSERT_THAT(run_here([&] { fit_stateful({.devices = 2, .max_steps = step}, {}, path); }),
                Completed());
    expect_same_end(run_here([&] { fit_stateful({.devices = 2}, path); }), whole);
  }
}

TEST_P(Resume, AfterAKillAtAnyStepEndsBitIdentical) {
  for (int64_t step = 0; step < kSteps; ++step) {
    for (const std::optional<int64_t> every : {std::optional<int64_t>(), {1}, {2}}) {
      SCOPED_TRACE(step);
      const Events events({{.step = step, .ranks = {1}, .action = actions::kill()}});
      const Report report = run_here(
          [&] {
            const auto saver = std::make_shared<ModelCheckpoint>(
                ModelCheckpointOptions{.every_n_train_steps = every});
            fit_stateful({.devices = 2, .callbacks = {saver, events.callback()}}, "last");
          },
          /*restarts=*/1);
      EXPECT_EQ(report.restarts, 1);
      expect_same_end(report, whole);
    }
  }
}

TEST_P(Resume, AfterASignalAtAnyPointEndsBitIdenticalUnasked) {
  using Hook = HookFunctions::Function HookFunctions::*;
  for (const Hook hook :
       {&HookFunctions::on_train_batch_start, &HookFunctions::on_after_backward,
        &HookFunctions::on_before_optimizer_step, &HookFunctions::on_train_batch_end,
        &HookFunctions::on_validation_end, &HookFunctions::on_train_epoch_end}) {
    for (const int64_t step : {1, 2, 3}) {
      const Report report = run_here(
          [&] {
            HookFunctions functions;
            functions.*hook = [&](Job& job) {  // One step apart on the two ranks.
              if (restart_count() > 0 || job.global_step() < step + job.global_rank()) return;
              raise_signal(step == 2 ? SIGTERM : SIGUSR1);
            };
            fit_stateful({.devices = 2, .callbacks = {callback(functions)}});
          },
          /*restarts=*/1);
      EXPECT_EQ(report.restarts, 1);
      EXPECT_THAT(report.rank(0).output, HasSubstr("Resuming from hpc_ckpt_"));
      expect_same_end(report, whole);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Resume, Values(0, 2),
                         [](const auto& gpus) { return gpus.param == 0 ? "cpu" : "gpu"; });

TEST(Preemption, SavesOnceAndAsksSlurmForARequeue) {
  const ScratchFolder folder;
  const Events events({{.step = 3, .ranks = {1}, .action = actions::signal(SIGUSR1)}});
  const Report report =
      run({.launcher = SlurmLauncher{.options = "--ntasks-per-node=2", .job_id = 77},
           .working_directory = folder.path()},
          [&] { fit_stateful({.callbacks = {events.callback()}}); });
  EXPECT_THAT(report, EndedIn(Outcome::kPreempted, Says("SIGUSR1", "hpc_ckpt_4.ckpt")));
  EXPECT_THAT(report.commands, ElementsAre(ElementsAre("scontrol", "requeue", "77")));
  EXPECT_THAT(DiskFileSystem().list(folder.path()), ElementsAre("hpc_ckpt_4.ckpt"));
}

TEST(Preemption, ARequeuedJobDoesNotGoBackToItsFirstCheckpoint) {
  const ScratchFolder folder;
  const fs::path first = folder.path() / "first.ckpt";
  ASSERT_THAT(run({}, [&] { fit_stateful({.devices = 2, .max_steps = 1}, {}, first); }),
              Completed());
  const Events events({{.step = 4, .action = actions::signal(SIGTERM)}});
  const Report report = run({.restarts = 1}, [&] {
    fit_stateful({.devices = 2, .callbacks = {events.callback()}}, first);
  });
  EXPECT_THAT(report.rank(0).output, HasSubstr("hpc_ckpt_5.ckpt at step 5"));
}

TEST(HpcSnapshot, ANewTrainerResumesFromItUnasked) {
  const ScratchFolder folder;
  const at::Tensor inputs = random_data()["inputs"];
  ToyModel model;
  Trainer first(quiet({.max_epochs = 1, .default_root_dir = folder.path()}));
  first.fit(model);
  EXPECT_EQ(first.save_hpc_snapshot(), folder.path() / "hpc_ckpt_32.ckpt");

  ToyModel fresh;
  int epochs = 0;
  const auto check = callback({.on_train_epoch_start = [&](Job& job) {
    ++epochs;
    EXPECT_EQ(job.global_step(), 32);
    EXPECT_TRUE(fresh.net().forward(inputs).equal(model.net().forward(inputs)));
  }});
  Trainer(quiet({.max_epochs = 2, .callbacks = {check}, .default_root_dir = folder.path()}))
      .fit(fresh);
  EXPECT_EQ(epochs, 1);
}

TEST(AnotherWorldSize, SeesTheRestOfTheEpochOnceAndSaysThatTheBatchChanged) {
  const ScratchFolder folder;
  std::vector<int64_t> seen;
  const auto fit = [&](int devices, std::optional<int64_t> max_steps) {
    return run({.gpus_per_node = 4, .working_directory = folder.path()}, [&] {
      Scripted model;
      model.train = [&](const Batch& batch, int64_t /*index*/) {
        seen.push_back(batch["id"].item<int64_t>());
        model.log("id", batch["id"], {.on_step = false});
        return model.parameters()[0].sum() + model.parameters()[1].sum();
      };
      Trainer trainer(
          quiet({.devices = devices, .strategy = "ddp", .max_epochs = 1, .max_steps = max_steps}));
      trainer.fit(model, DataLoader(Batch{{"id", at::arange(14)}}, {.shuffle = true}));
      trainer.save_hpc_snapshot();
    });
  };
  ASSERT_THAT(fit(2, 3), Completed());
  const Report resumed = fit(4, std::nullopt);
  EXPECT_THAT(resumed,
              AllOf(Completed(), HasFinding("global_batch_changed", Says("from 2", "to 4"))));
  EXPECT_THAT(seen, UnorderedElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13));
  EXPECT_EQ(resumed.metrics.at("id"), 6.5);
  for (int rank = 0; rank < 4; ++rank) EXPECT_THAT(resumed.rank(rank), UsedOnlyGpu(rank));
}

TEST(Saving, OnRankZeroAloneIsNamed) {
  const Events events({{.step = 1, .ranks = {0}, .action = actions::save_checkpoint()}});
  const Report report = run({}, [&] {
    ToyModel model;
    Trainer(quiet({.devices = 2, .strategy = "ddp", .callbacks = {events.callback()}})).fit(model);
  });
  EXPECT_THAT(report, EndedIn(Outcome::kCollectiveMismatch, Says("save_checkpoint", "gradients")));
}

/// Files in memory, on a machine that loses power at its nth change. What was not synced is lost,
/// except that names may have reached the disk early, before the bytes that they refer to.
class FragileDisk final : public FileSystem, public ForwardingHost {
 public:
  struct PowerCut {};

  FileSystem& files() const override { return const_cast<FragileDisk&>(*this); }
  bool exists(const Path& path) override { return names_.contains(path); }
  std::string read(const Path& path) override { return names_.at(path)->bytes; }
  std::vector<std::string> list(const Path& /*folder*/) override { return {}; }
  void create_directories(const Path& /*folder*/) override {}
  void write(const Path& path, std::string_view bytes) override {
    change();
    if (!names_[path]) names_[path] = std::make_shared<File>();
    *names_[path] = {};
    append(path, bytes);
  }
  void append(const Path& path, std::string_view bytes) override {
    names_.at(path)->bytes += bytes.substr(0, bytes.size() / 2);
    change();
    if (full) throw IoError("Cannot write " + path.string() + ": No space left on device.");
    names_.at(path)->bytes += bytes.substr(bytes.size() / 2);
  }
  void sync(const Path& path) override {
    change();
    if (exists(path)) {
      names_[path]->durable = names_[path]->bytes;
    } else {
      durable_names_ = names_;
    }
  }
  void rename(const Path& from, const Path& to) override {
    change();
    names_[to] = names_.extract(from).mapped();
  }
  void remove(const Path& path) override { names_.erase(path); }

  std::string after_power_cut(const Path& path, bool names_arrived) const {
    return (names_arrived ? names_ : durable_names_).at(path)->durable;
  }
  size_t count() const { return names_.size(); }

  int changes_left = -1;
  bool full = false;

 private:
  struct File {
    std::string bytes, durable;
  };
  void change() {
    if (changes_left-- == 0) throw PowerCut();
  }

  std::map<Path, std::shared_ptr<File>> names_, durable_names_;
  ScopedHost scope_{*this};
};

int64_t step_in(const std::string& bytes) {
  return State(from_bytes(bytes)).get<int64_t>("global_step");
}

TEST(Saving, APowerCutAtAnyPointLeavesTheOldOrTheNewCheckpoint) {
  ToyModel model;
  Trainer older(quiet({.max_steps = 1}));
  Trainer newer(quiet({.max_steps = 2}));
  older.fit(model);
  newer.fit(model);
  for (int changes = 0;; ++changes) {
    FragileDisk disk;
    older.save_checkpoint("run/a.ckpt");
    disk.changes_left = changes;
    try {
      newer.save_checkpoint("run/a.ckpt");
    } catch (const FragileDisk::PowerCut&) {
      EXPECT_THAT(step_in(disk.after_power_cut("run/a.ckpt", true)), AnyOf(1, 2));
      EXPECT_THAT(step_in(disk.after_power_cut("run/a.ckpt", false)), AnyOf(1, 2));
      continue;
    }
    EXPECT_GE(changes, 5);  // Creating, writing, syncing, renaming, and syncing the folder.
    EXPECT_EQ(step_in(disk.after_power_cut("run/a.ckpt", false)), 2);
    break;
  }
}

TEST(Saving, AFullDiskFailsOnEveryRankAndKeepsTheOldFile) {
  const Report report = run({}, [] {
    FragileDisk disk;
    ToyModel model;
    const auto saver = callback({.on_train_batch_end = [&](Job& job) {
      disk.full = job.global_step() == 2;
      job.save_checkpoint("a.ckpt");
    }});
    Trainer trainer(quiet({.devices = 3, .strategy = "ddp", .callbacks = {saver}}));
    EXPECT_THAT([&] { trainer.fit(model); }, Refuses<IoError>("No space left"));
    if (!trainer.is_global_zero()) return;
    EXPECT_EQ(step_in(disk.read("a.ckpt")), 1);
    EXPECT_EQ(disk.count(), 1);
  });
  EXPECT_THAT(report, Completed());
}

TEST(Loading, AFileThatDoesNotFitIsRefusedByNameAndChangesNothing) {
  const ScratchFolder folder;
  DiskFileSystem disk(folder.path());
  const auto save = [&](const std::string& name, Module&& model) {
    Trainer trainer(quiet({.max_steps = 1}));
    trainer.fit(model);
    trainer.save_checkpoint(folder.path() / name);
    return disk.read(name);
  };
  const std::string good = save("good", ToyModel());
  disk.write("truncated", good.substr(0, good.size() / 2));
  disk.write("text", "epoch,step\n");
  disk.write("empty", "");
  State newer(from_bytes(good));
  disk.write("weights", to_bytes(newer.get<State>("state_dict").value()));
  newer.set("lockstep_format", int64_t{2});
  disk.write("newer", to_bytes(newer.value()));
  save("wider", ToyModel(Sequential(nn::Linear(32, 4), nn::Linear(4, 2))));
  Scripted with_adam;
  with_adam.configure = [&] { return Optimizers(torch::optim::Adam(with_adam.parameters())); };
  save("adam", std::move(with_adam));

  for (const auto& [name, cause] : {std::pair{"truncated", "truncated"},
                                    {"text", "not a PyTorch"},
                                    {"empty", "empty"},
                                    {"weights", "not a Lockstep checkpoint"},
                                    {"newer", "format version 2"},
                                    {"wider", "net.0.weight has shape [4, 32]"},
                                    {"adam", "holds Adam"}}) {
    ToyModel model;
    const at::Tensor before = flat(model.parameters());
    Trainer trainer(quiet({}));
    const fs::path path = folder.path() / name;
    EXPECT_THAT([&] { trainer.fit(model, {.ckpt_path = path}); },
                Refuses<CheckpointError>(path.string(), cause));
    EXPECT_TRUE(flat(model.parameters()).equal(before));
    EXPECT_EQ(trainer.global_step(), 0);
  }
}

// Written by tools/checkpoints/write_sample.cc. Never replace it: later releases must resume it.
TEST(Loading, AVersionOneCheckpointResumesToTheUninterruptedRunsWeights) {
  const fs::path sample = fs::absolute("framework/checkpoint/samples/v1.ckpt");
  const Report whole = run({}, [] { samples::fit(/*max_steps=*/{}, {}, {}); });
  const Report resumed = run({}, [&] { samples::fit(/*max_steps=*/{}, sample, {}); });
  ASSERT_THAT(resumed, Completed());
  EXPECT_THAT(resumed.rank(0).output, HasSubstr("at step 5"));
  EXPECT_LT(distance(weights_of(resumed), weights_of(whole)), 1e-6);
  EXPECT_NEAR(resumed.metrics.at("train_loss"), whole.metrics.at("train_loss"), 1e-6);
}

TEST(Loading, HooksAndCallbacksGetBackWhatTheySaved) {
  struct Remembering : ToyModel {
    void on_save_checkpoint(State& checkpoint) override { checkpoint.set("note", note); }
    void on_load_checkpoint(const State& checkpoint) override {
      note = checkpoint.get<std::string>("note");
    }
    std::string note;
  };
  struct Counting : Callback {
    void on_train_epoch_end() override { ++epochs; }
    State state_dict() const override {
      State state;
      state.set("epochs", epochs);
      return state;
    }
    void load_state_dict(const State& state) override { epochs = state.get<int64_t>("epochs"); }
    int64_t epochs = 0;
  };
  const ScratchFolder folder;
  for (const int64_t epochs : {2, 5}) {
    Remembering model;
    model.note = std::to_string(epochs);
    const auto counting = std::make_shared<Counting>();
    Trainer trainer(
        quiet({.max_epochs = epochs, .callbacks = {counting}, .default_root_dir = folder.path()}));
    trainer.fit(model, random_loader(2));
    trainer.save_hpc_snapshot();
    EXPECT_EQ(model.note, "2");
    EXPECT_EQ(counting->epochs, epochs);
  }
}

int64_t first_step_of(TrainerOptions options, const fs::path& ckpt_path) {
  int64_t first = -1;
  ToyModel model;
  options.callbacks.push_back(
      callback({.on_train_start = [&](Job& job) { first = job.global_step(); }}));
  options.enable_progress_bar = options.enable_model_summary = false;
  Trainer(options).fit(model, {.ckpt_path = ckpt_path});
  return first;
}

TEST(CkptPath, LastFindsTheCheckpointsOfAnEarlierVersion) {
  const ScratchFolder folder;
  EXPECT_EQ(first_step_of({.max_steps = 3, .default_root_dir = folder.path()}, "last"), 0);
  fs::create_directories(folder.path() / "lockstep_logs/version_1");  // It died before saving.
  EXPECT_EQ(first_step_of({.max_steps = 5, .default_root_dir = folder.path()}, "last"), 3);
  EXPECT_EQ(first_step_of({.max_steps = 7, .default_root_dir = folder.path()}, "last"), 5);
}

TEST(HpcSnapshot, YieldsToACheckpointThatWasSavedAfterIt) {
  for (const bool named : {false, true}) {
    const ScratchFolder folder;
    const auto until = [&](int64_t steps) {
      const auto saver = std::make_shared<ModelCheckpoint>(
          ModelCheckpointOptions{.dirpath = folder.path() / "kept", .save_last = true});
      return TrainerOptions{
          .max_steps = steps, .callbacks = {saver}, .default_root_dir = folder.path()};
    };
    const fs::path path = named ? folder.path() / "kept/last.ckpt" : fs::path();
    first_step_of(until(1), {});
    ToyModel model;
    Trainer preempted(quiet(until(2)));
    preempted.fit(model, {.ckpt_path = path});
    preempted.save_hpc_snapshot();
    EXPECT_EQ(first_step_of(until(6), path), 2);
    EXPECT_EQ(first_step_of(until(8), path), 6);
  }
}

TEST(CkptPath, ADamagedLastCheckpointIsRefusedOnEveryRank) {
  const ScratchFolder folder;
  fs::create_directory(folder.path() / "checkpoints");
  std::ofstream(folder.path() / "checkpoints/last.ckpt") << "cut off";
  const Report report = run({.gpus_per_node = 2}, [&] {
    EXPECT_THAT([&] { fit_stateful({.default_root_dir = folder.path()}, "last"); },
                Refuses<CheckpointError>("last.ckpt"));
  });
  EXPECT_THAT(report, Completed());
}

TEST(CkptPath, BestIsOfTheCallbackThatMonitors) {
  const ScratchFolder folder;
  Scripted model;
  model.validate = [&](const Batch&, int64_t) {
    model.log("epoch", static_cast<double>(model.job().current_epoch()));
    model.log("weight", model.parameters().front().sum());
  };
  Trainer trainer(quiet(
      {.max_epochs = 3,
       .callbacks = {std::make_shared<ModelCheckpoint>(),
                     std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.monitor = "epoch"})},
       .default_root_dir = folder.path()}));
  std::vector<double> weights;
  model.train = [&](const Batch& batch, int64_t) {
    weights.push_back(model.parameters().front().sum().item<double>());
    return model.loss(batch);
  };
  trainer.fit(model, random_loader(2), random_loader(2));
  EXPECT_EQ(trainer.validate(model, random_loader(2), "best").at("weight"), weights.at(1));
}

}  // namespace
}  // namespace lockstep::test
