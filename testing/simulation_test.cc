// Simulated processes: what each has to itself, their clock, and their seeded schedule.

#include <sched.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "lockstep/framework/host/host.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/ranks.h"
#include "lockstep/testing/run.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::SizeIs;
using ::testing::UnorderedElementsAre;

TEST(SimulatedProcess, HasItsOwnEnvironment) {
  ::setenv("LOCKSTEP_OUTSIDE", "real", /*overwrite=*/1);
  const Report report = run_ranks({.world_size = 3}, [](const Communicator& ranks) {
    const std::string own = std::to_string(ranks.rank());
    EXPECT_EQ(std::getenv("LOCKSTEP_OUTSIDE"), nullptr);
    for (int round = 0; round < 3; ++round) {
      ::setenv(("LOCKSTEP_" + std::to_string(round)).c_str(), own.c_str(), /*overwrite=*/1);
      ranks.barrier();
    }
    if (ranks.rank() == 0) ::unsetenv("LOCKSTEP_1");
    ranks.barrier();
    EXPECT_STREQ(std::getenv("RANK"), own.c_str());
    EXPECT_STREQ(std::getenv("LOCKSTEP_0"), own.c_str());
    EXPECT_EQ(current_host().env("LOCKSTEP_1").has_value(), ranks.rank() != 0);
    EXPECT_EQ(current_host().env("LOCKSTEP_2"), own);
  });
  EXPECT_THAT(report, Completed());
  EXPECT_EQ(std::getenv("LOCKSTEP_0"), nullptr);
  EXPECT_STREQ(std::getenv("LOCKSTEP_OUTSIDE"), "real");
  ::unsetenv("LOCKSTEP_OUTSIDE");
}

TEST(SimulatedProcess, MayUseEveryCoreThatItsCallerMay) {
  const auto cores = [] {
    cpu_set_t allowed;
    ::sched_getaffinity(0, sizeof allowed, &allowed);
    return CPU_COUNT(&allowed);
  };
  const int callers = cores();
  const Report report = run_ranks({.world_size = 3}, [&](const Communicator& ranks) {
    EXPECT_EQ(cores(), callers);
    ranks.barrier();
    EXPECT_EQ(cores(), callers);
  });
  EXPECT_THAT(report, Completed());
  EXPECT_EQ(cores(), callers);
}

TEST(SimulatedProcess, HasItsNodesNameAndGpus) {
  std::vector<std::string> seen;
  const Report report = run({.nodes = "gpu-[08-09]", .gpus_per_node = {1, 4}}, [&] {
    seen.push_back(current_host().host_name() + "/" + std::to_string(torch::cuda::device_count()));
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(seen, UnorderedElementsAre("gpu-08/1", "gpu-09/4"));
}

TEST(SimulatedProcess, HasItsOwnOutputAndGpu) {
  const Report report =
      run_ranks({.world_size = 10, .backend = "nccl"}, [](const Communicator& ranks) {
        std::cout << "rank ";
        ranks.barrier();
        std::cout << ranks.rank();
      });
  ASSERT_THAT(report, Completed());
  EXPECT_EQ(report.rank(9).output, "rank 9");
  EXPECT_EQ(report.rank(9).host, "node1");
  EXPECT_THAT(report.rank(9), UsedOnlyGpu(1));
  EXPECT_THAT(report.rank(9).barrier_devices, ElementsAre(1));
}

// Each rank's second draw, made after the others have had their turn.
std::vector<double> draws(const RanksOptions& options, std::optional<uint64_t> manual_seed = {}) {
  std::vector<double> drawn(options.world_size);
  EXPECT_THAT(run_ranks(options,
                        [&](const Communicator& ranks) {
                          if (manual_seed) torch::manual_seed(*manual_seed);
                          torch::randn({1}, ranks.device());
                          ranks.barrier();
                          drawn[ranks.rank()] = torch::randn({1}, ranks.device()).item<double>();
                        }),
              Completed());
  return drawn;
}

TEST(SimulatedProcess, DrawsItsOwnNumbersUnlessSeeded) {
  for (const std::string backend : {"gloo", "nccl"}) {
    const std::vector<double> drawn = draws({.world_size = 4, .backend = backend});
    EXPECT_THAT(std::set(drawn.begin(), drawn.end()), SizeIs(4));
    EXPECT_EQ(draws({.world_size = 4, .backend = backend}), drawn);
    EXPECT_NE(draws({.world_size = 4, .backend = backend, .seed = 1}), drawn);

    torch::manual_seed(7);
    torch::randn({1});
    const auto alone = torch::randn({1}).item<double>();
    EXPECT_THAT(draws({.world_size = 4, .backend = backend}, 7), Each(alone));
  }
}

TEST(SimulatedProcess, LeavesTheTestsGeneratorAlone) {
  torch::manual_seed(3);
  const at::Tensor expected = torch::rand({4});
  torch::manual_seed(3);
  draws({}, 99);
  EXPECT_TRUE(torch::rand({4}).equal(expected));
}

TEST(SimulatedProcess, StartsChildrenThatInheritItsEnvironment) {
  std::vector<std::string> seen;
  const Report report = run({.env = {{"SHARED", "a"}}}, [&] {
    Host& host = current_host();
    if (!host.env("CHILD")) {
      host.set_env("LATE", "b");
      host.relaunch({{.rank = 1, .variables = {{"CHILD", "c"}}}});
    }
    seen.push_back(*host.env("SHARED") + *host.env("LATE") + host.env("CHILD").value_or(""));
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(seen, ElementsAre("ab", "abc"));
}

TEST(VirtualTime, SleepersWakeInOrderAndOverlap) {
  std::vector<int> woken;
  const Report report = run_ranks({.world_size = 3}, [&](const Communicator& ranks) {
    const auto start = current_host().now();
    current_host().sleep_for(24h * (3 - ranks.rank()));
    EXPECT_EQ(current_host().now() - start, 24h * (3 - ranks.rank()));
    woken.push_back(ranks.rank());
  });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(woken, ElementsAre(2, 1, 0));
  EXPECT_DOUBLE_EQ(report.virtual_seconds, 3 * 86400);
}

struct Schedule {
  std::vector<int> turns;
  std::string digest;
  float sum = 0;
};

Schedule schedule_of(uint64_t seed) {
  Schedule schedule;
  const Report report = run_ranks({.world_size = 4, .seed = seed}, [&](const Communicator& ranks) {
    for (int round = 0; round < 5; ++round) {
      schedule.turns.push_back(ranks.rank());
      const std::array<float, 4> terms = {1e8, 1, -1e8, 1};
      const at::Tensor sum = torch::tensor(terms.at(ranks.rank()));
      ranks.all_reduce(sum);
      schedule.sum = sum.item<float>();
    }
  });
  EXPECT_THAT(report, Completed());
  schedule.digest = report.trace_digest;
  return schedule;
}

TEST(Seed, DecidesTheScheduleAndNotTheSums) {
  constexpr int kSeeds = 16;
  std::set<std::vector<int>> schedules;
  std::set<std::string> digests;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    const Schedule first = schedule_of(seed);
    const Schedule again = schedule_of(seed);
    EXPECT_EQ(again.turns, first.turns);
    EXPECT_EQ(again.digest, first.digest);
    EXPECT_EQ(first.sum, 1);  // In rank order the first 1 is rounded away, and the second is not.
    schedules.insert(first.turns);
    digests.insert(first.digest);
  }
  EXPECT_THAT(schedules, SizeIs(kSeeds));
  EXPECT_THAT(digests, SizeIs(kSeeds));
}

TEST(TraceDigest, CoversTheCollectives) {
  const auto digest = [](int64_t length, Communicator::Op op) {
    return run_ranks(
               {}, [&](const Communicator& ranks) { ranks.all_reduce(torch::ones({length}), op); })
        .trace_digest;
  };
  EXPECT_NE(digest(1, Communicator::Op::SUM), digest(2, Communicator::Op::SUM));
  EXPECT_NE(digest(1, Communicator::Op::SUM), digest(1, Communicator::Op::MAX));
}

TEST(Simulation, RunsHundredsOfRanks) {
  const Report report =
      run_ranks({.world_size = 512, .backend = "nccl"}, [](const Communicator& ranks) {
        EXPECT_EQ(ranks.reduce_numbers({1.0 * ranks.rank()}, Communicator::Op::SUM).front(),
                  512 * 511 / 2);
      });
  EXPECT_THAT(report, Completed());
  EXPECT_THAT(report.ranks, SizeIs(512));
}

}  // namespace
}  // namespace lockstep::test
