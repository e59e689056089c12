// What saving and logging cost a rank's CPU in memory.

#include <c10/util/ThreadLocalDebugInfo.h>

#include "lockstep/framework/state/pickle.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

/// The most bytes of CPU tensors that the calling thread has added while `action` ran.
int64_t peak_bytes_of(const std::function<void()>& action) {
  struct Counter : c10::MemoryReportingInfoBase {
    bool memoryProfilingEnabled() const override { return true; }
    void reportMemoryUsage(void*, int64_t bytes, size_t, size_t, c10::Device device) override {
      if (device.is_cpu()) peak = std::max(peak, now += bytes);
    }
    int64_t now = 0;
    int64_t peak = 0;
  };
  const auto counter = std::make_shared<Counter>();
  const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, counter);
  action();
  return counter->peak;
}

/// Notes the most that was handed to the disk at once.
struct WatchedDisk : DiskFileSystem, ForwardingHost {
  using DiskFileSystem::DiskFileSystem;
  FileSystem& files() const override { return const_cast<WatchedDisk&>(*this); }
  void write(const Path& path, std::string_view bytes) override {
    DiskFileSystem::write(path, {});
    append(path, bytes);
  }
  void append(const Path& path, std::string_view bytes) override {
    if (full) throw IoError("No space left on device.");
    largest = std::max(largest, bytes.size());
    DiskFileSystem::append(path, bytes);
  }
  size_t largest = 0;
  bool full = false;
  ScopedHost scope{*this};
};

struct Large : ToyModel {
  explicit Large(bool sharded) : zero_redundancy(sharded) {
    net().push_back(nn::Linear(2, 600));
    for (int i = 0; i < 8; ++i) net().push_back(nn::Linear(600, 600));
    net().push_back(nn::Linear(600, 2));
  }
  Optimizers configure_optimizers() override {
    const auto adam = std::make_shared<torch::optim::Adam>(parameters());
    if (zero_redundancy) return ZeroRedundancyOptimizer(adam, job().communicator());
    return adam;
  }
  bool zero_redundancy;
};

TEST(SavingACheckpoint, HoldsAFractionOfItAtATimeAndSurvivesAFullDiskOnTheWay) {
  for (const StrategyOptions& strategy : {StrategyOptions{.name = "ddp"},
                                          {.name = "ddp", .bucket_cap_mb = 1},
                                          {.name = "zero", .stage = 3},
                                          {.name = "pipeline"}}) {
    const ScratchFolder folder;
    const Report report = run({.mode = RunMode::kSim, .gpus_per_node = 3, .checks = false}, [&] {
      // A virtual GPU keeps what a rank has queued in host memory, which a real one does not.
      current_host().set_env("TORCH_NCCL_BLOCKING_WAIT", "1");
      WatchedDisk disk(folder.path());
      Large model(/*sharded=*/strategy.bucket_cap_mb == 1);
      const auto save = callback({.on_train_end = [&](Job& job) {
        disk.full = true;
        EXPECT_THAT([&] { job.save_checkpoint("a.ckpt"); }, Refuses<IoError>("No space"));
        disk.full = false;
        const int64_t peak = peak_bytes_of([&] { job.save_checkpoint("a.ckpt"); });
        const auto size =
            static_cast<int64_t>(std::filesystem::file_size(folder.path() / "a.ckpt"));
        EXPECT_GT(size, 3 * 8 * 600 * 600 * 4);
        EXPECT_THAT(peak + disk.largest, AllOf(Gt(0), Lt(size / 4))) << strategy.name;
      }});
      Trainer(quiet({.strategy = strategy, .max_steps = 1, .callbacks = {save}})).fit(model);
    });
    ASSERT_THAT(report, Completed());
    Large loaded(false);
    load_from_checkpoint(loaded, folder.path() / "a.ckpt");
    EXPECT_TRUE(flat(loaded.parameters()).equal(weights_of(report)));
  }
}

TEST(SavingACheckpoint, ShowsAHookTheWholeTensors) {
  struct Reading : ToyModel {
    void on_save_checkpoint(State& checkpoint) override {
      if (!job().is_global_zero()) return;
      checkpoint.set("copy",
                     checkpoint.get<State>("state_dict").get<at::Tensor>("net.0.weight").clone());
    }
  };
  const ScratchFolder folder;
  const Report report = run({.gpus_per_node = 3, .working_directory = folder.path()}, [] {
    Reading model;
    const auto save = callback({.on_train_end = [](Job& job) { job.save_checkpoint("a.ckpt"); }});
    Trainer(quiet({.strategy = StrategyOptions{.name = "zero", .stage = 3},
                   .max_steps = 1,
                   .callbacks = {save}}))
        .fit(model);
  });
  const State saved(from_bytes(DiskFileSystem(folder.path()).read("a.ckpt")));
  EXPECT_TRUE(saved.get<at::Tensor>("copy").equal(report.weights.at(0).second));
}

TEST(RanksThatLogDifferentKeys, CostEachTheSameInAnyWorld) {
  const auto peak_of_rank_one = [](int ranks) {
    int64_t peak = 0;
    const Report report = run({.mode = RunMode::kSim}, [&] {
      Scripted model;
      model.validate = [&](const Batch&, int64_t) {
        model.log(model.job().is_global_zero() ? "first" : "other", model.job().global_rank());
      };
      Trainer trainer(quiet({.devices = ranks, .strategy = "ddp"}));
      const DataLoader few = random_loader(3);
      const int64_t own = peak_bytes_of([&] {
        EXPECT_THAT(trainer.validate(model, few),
                    ElementsAre(Pair("first", 0), Pair("other", 1.5)));
        EXPECT_EQ(trainer.predict(model, few).size(), 3);
      });
      if (trainer.global_rank() == 1) peak = own;
    });
    EXPECT_THAT(report, Completed());
    return peak;
  };
  EXPECT_THAT(peak_of_rank_one(64), AllOf(Gt(0), Le(2 * peak_of_rank_one(4))));
}

}  // namespace
}  // namespace lockstep::test
