// The fakes, mocks, gates and toys that users' tests are made of.

#include <arpa/inet.h>

#include <gtest/gtest-spi.h>

#include "lockstep/framework/host/internal/descriptor.h"
#include "lockstep/testing/internal/support.h"

namespace lockstep::test {
namespace {

TEST(Fakes, NestAndAreUndoneAlsoByAnException) {
  const ScopedEnv outer({{"KEPT", "outer"}, {"HIDDEN", "outer"}, {"ADDED", std::nullopt}});
  const int gpus = current_host().gpu_count();
  const auto fake_and_throw = [&] {
    const ScopedEnv inner({{"KEPT", "inner"}, {"HIDDEN", std::nullopt}});
    const ScopedGpuCount count(gpus + 16);
    const ScopedInteractive notebook;
    current_host().set_env("ADDED", "inner");
    EXPECT_EQ(current_host().env("KEPT"), "inner");
    EXPECT_EQ(current_host().env("HIDDEN"), std::nullopt);
    EXPECT_EQ(current_host().gpu_count(), gpus + 16);
    Trainer({.devices = 2, .strategy = "ddp"});
  };
  EXPECT_THAT(fake_and_throw, Refuses("ddp", "interactive"));
  EXPECT_EQ(current_host().env("KEPT"), "outer");
  EXPECT_EQ(current_host().env("HIDDEN"), "outer");
  EXPECT_EQ(current_host().env("ADDED"), std::nullopt);
  EXPECT_EQ(current_host().gpu_count(), gpus);
  EXPECT_FALSE(current_host().interactive());
}

void fit_on_two() {
  ToyModel model;
  Trainer(quiet({.devices = 2, .strategy = "ddp", .max_steps = 2})).fit(model);
}

TEST(Mocks, StandAloneForBarrierConnectingAndLaunching) {
  NiceMock<MockHost> host;
  const InSequence in_order;
  EXPECT_CALL(host, relaunch(ElementsAre(Field(&Child::rank, 1))));
  EXPECT_CALL(host, init_process_group(Field(&ProcessGroupOptions::world_size, 2)));
  host.on_backend([](MockBackend& backend) { EXPECT_CALL(backend, barrier).Times(AtLeast(1)); });
  fit_on_two();
}

TEST(Mocks, SpyOnOneRankWhileTheCallsGoThrough) {
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    const auto spy = [mode](int launches) {
      return run({.mode = mode}, [launches] {
        if (current_host().env("LOCAL_RANK")) return fit_on_two();
        NiceMock<MockHost> host(Calls::kGoThrough);
        EXPECT_CALL(host, relaunch).Times(launches);
        host.on_backend(
            [](MockBackend& backend) { EXPECT_CALL(backend, allreduce).Times(AtLeast(2)); });
        fit_on_two();
      });
    };
    EXPECT_THAT(spy(1), AllOf(Completed(), HasEqualReplicas()));
    EXPECT_NONFATAL_FAILURE(spy(2), "On rank 0");
  }
}

TEST(Gates, SkipWithTheReason) {
  EXPECT_EQ(reason_to_skip({.backend = "gloo"}), std::nullopt);
  EXPECT_THAT(reason_to_skip({.min_gpus = 1000}), Optional(Says("needs 1000 real GPUs")));
  EXPECT_THAT(reason_to_skip({.standalone = true}), Optional(Says("tools/standalone.py")));
  EXPECT_THAT(reason_to_skip({.backend = "nccl"}), Optional(Says("NCCL", "--config=cuda")));
  EXPECT_THAT([] { reason_to_skip({.backend = "mpi"}); }, Refuses("no backend \"mpi\""));

  TestPartResultArray results;
  {
    const ScopedFakeTestPartResultReporter reporter(&results);
    [] {
      LOCKSTEP_SKIP_UNLESS({.min_gpus = 1000, .standalone = true});
      FAIL();
    }();
  }
  ASSERT_EQ(results.size(), 1);
  EXPECT_TRUE(results.GetTestPartResult(0).skipped());
  EXPECT_THAT(results.GetTestPartResult(0).message(), Says("1000 real GPUs"));
}

TEST(Modes, AScopeSetsTheDefaultAndGpuModeSaysWhatItLacks) {
  const ScopedMode outer(RunMode::kProcess);
  {
    const ScopedMode inner(parse_mode(" GPU"));
    EXPECT_THAT(run({.gpus_per_node = 64}, [] {}),
                EndedIn(Outcome::kMisconfigured, Says("64 real GPUs")));
    EXPECT_THAT(run({}, fit_on_two), AllOf(Completed(), HasEqualReplicas()));
  }
  EXPECT_EQ(RunOptions().mode, RunMode::kProcess);
  EXPECT_THAT([] { parse_mode("real"); }, Refuses("\"real\"", "sim, process or gpu"));
}

TEST(Toys, CanBeSubclassedAndOneCallSeedsThem) {
  struct Frozen : ToyModel {
    Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), 0); }
  };
  const auto trained = [](uint64_t seed, auto make) {
    seed_everything(seed);
    auto model = make();
    Trainer(quiet({.max_steps = 3}))
        .fit(model, random_loader(16, {.batch_size = 2, .shuffle = true}));
    return flat(model.parameters());
  };
  const auto toy = [] { return ToyModel(); };
  EXPECT_TRUE(trained(1, toy).equal(trained(1, toy)));
  EXPECT_FALSE(trained(1, toy).equal(trained(2, toy)));
  const at::Tensor frozen = trained(1, [] { return Frozen(); });
  seed_everything(1);
  EXPECT_TRUE(frozen.equal(flat(ToyModel().parameters())));
}

TEST(Scratch, APortCanBeBoundAndAFolderGoesWithItsScope) {
  const lockstep::internal::Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(free_port()), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  EXPECT_NE(address.sin_port, 0);
  EXPECT_EQ(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);

  std::filesystem::path path;
  {
    const ScratchFolder folder;
    path = folder.path();
    EXPECT_NE(ScratchFolder().path(), path);
    DiskFileSystem(path).write("file", "text");
  }
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace lockstep::test
