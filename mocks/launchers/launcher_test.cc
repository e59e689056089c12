// Gives what each fake launcher starts to the real resolver.

#include "lockstep/mocks/launchers/launcher.h"

#include <numeric>
#include <random>
#include <set>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "lockstep/framework/plan/resolve.h"
#include "lockstep/mocks/gpu/visible_devices.h"
#include "lockstep/mocks/launchers/fake_machine.h"

namespace lockstep::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Cluster cluster_of(const std::vector<int>& gpus) {
  Cluster cluster;
  for (const int count : gpus)
    cluster.nodes.push_back({fmt::format("n{}", cluster.nodes.size()), count});
  return cluster;
}

struct Rank {
  Plan plan;
  int node;
  int physical_gpu;
};

std::vector<Rank> resolve_all(const Launcher& launcher, const Cluster& cluster,
                              const Request& request = {.accelerator = "gpu", .strategy = "ddp"}) {
  const Launch started = launch(launcher, cluster);
  std::vector<Rank> ranks;
  for (const ProcessSpec& process : started.processes) {
    std::vector<int> all(cluster.nodes[process.node].gpus);
    std::iota(all.begin(), all.end(), 0);
    FakeMachine machine(0, process.env);
    const auto gpus =
        visible_gpus(machine.env("CUDA_VISIBLE_DEVICES"), process.accessible_gpus.value_or(all));
    machine.gpus = static_cast<int>(gpus.size());
    machine.host = cluster.nodes[process.node].name;
    machine.files = started.files;
    const Plan plan = resolve(request, machine);
    ranks.push_back({plan, process.node, gpus.at(plan.own_gpus.at(0))});
  }
  return ranks;
}

/// Every rank once, every GPU once, and one meeting point.
void expect_one_rank_per_gpu(const std::vector<Rank>& ranks, size_t gpus) {
  std::set<int> numbers;
  std::set<std::pair<int, int>> used;
  for (const auto& [plan, node, physical_gpu] : ranks) {
    numbers.insert(plan.placement.rank);
    used.emplace(node, physical_gpu);
    EXPECT_EQ(plan.placement.world_size, gpus);
    EXPECT_EQ(plan.placement.node_rank, node);
    EXPECT_EQ(plan.placement.main_address, ranks[0].plan.placement.main_address);
    EXPECT_EQ(plan.placement.main_port, ranks[0].plan.placement.main_port);
  }
  EXPECT_EQ(ranks.size(), gpus);
  EXPECT_EQ(numbers.size(), gpus);
  EXPECT_EQ(used.size(), gpus);
}

TEST(Launchers, AnySoundLaunchGivesEachRankAGpuOfItsOwn) {
  std::mt19937 random(1);
  for (int round = 0; round < 25; ++round) {
    const int nodes = 1 + static_cast<int>(random() % 4);
    const int gpus = 1 + static_cast<int>(random() % 8);
    const bool cgroups = random() % 2 == 0;
    const char* distribution = random() % 2 == 0 ? "block" : "cyclic";
    const auto slurm = [&](const std::string& gpu_options) {
      return SlurmLauncher{.options = fmt::format("-N{} --ntasks-per-node={} -m {} {}", nodes, gpus,
                                                  distribution, gpu_options),
                           .constrain_devices = cgroups};
    };
    const std::vector<Launcher> launchers = {
        slurm(fmt::format("--gres=gpu:{}", gpus)),
        slurm("--gpus-per-task=1"),
        slurm("--gpus-per-task=1 --gpu-bind=none"),
        slurm(fmt::format("--gpus-per-node={} --gpu-bind=single:1", gpus)),
        SlurmLauncher{.options = fmt::format("-N{} --gpus-per-node={}", nodes, gpus),
                      .torchrun = "--nproc-per-node=$SLURM_GPUS_ON_NODE",
                      .constrain_devices = cgroups},
        TorchrunLauncher{"--nproc_per_node gpu"},
        TorchrunLauncher{fmt::format("--nproc-per-node={} --rdzv-backend=c10d", gpus)},
        KubeflowLauncher{.torchrun = ""},
        MpiLauncher{},
        MpiLauncher{fmt::format("-np {} --map-by node", nodes * gpus)},
        LsfLauncher{},
    };
    Request request{.accelerator = "gpu", .strategy = "ddp"};
    if (random() % 2 == 0) request.devices = gpus;
    if (random() % 2 == 0) request.num_nodes = nodes;
    for (size_t i = 0; i < launchers.size(); ++i) {
      SCOPED_TRACE(fmt::format("launcher {} on {} x {}", i, nodes, gpus));
      expect_one_rank_per_gpu(
          resolve_all(launchers[i], cluster_of(std::vector(nodes, gpus)), request),
          static_cast<size_t>(nodes) * gpus);
    }
  }
}

TEST(Launchers, NodesMayHaveUnequalGpuCounts) {
  for (const Launcher& launcher :
       std::vector<Launcher>{SlurmLauncher{.options = "--ntasks=7 --gpus-per-task=1"},
                             TorchrunLauncher{"--nproc-per-node=gpu"},
                             KubeflowLauncher{.torchrun = ""}, MpiLauncher{}, LsfLauncher{}}) {
    SCOPED_TRACE(launcher.index());
    expect_one_rank_per_gpu(resolve_all(launcher, cluster_of({1, 4, 2})), 7);
  }
}

TEST(Launchers, AJobFileRunsOnTheGivenClusterAndOptionsOverruleIt) {
  const std::filesystem::path folder = "job_files/testdata";
  const Cluster cluster = cluster_of({8, 8});
  expect_one_rank_per_gpu(
      resolve_all(SlurmLauncher{.script = folder / "tasks_per_node.sbatch"}, cluster), 8);
  expect_one_rank_per_gpu(
      resolve_all(SlurmLauncher{.options = "-N1", .script = folder / "tasks_per_node.sbatch"},
                  cluster),
      4);
  expect_one_rank_per_gpu(
      resolve_all(KubeflowLauncher{.manifest = folder / "substituted_options.yaml"}, cluster), 16);
}

TEST(Launchers, AnyTaskCountThatDiffersFromDevicesIsRefusedWithBothNumbers) {
  for (int tasks = 1; tasks <= 4; ++tasks) {
    for (int devices = 1; devices <= 4; ++devices) {
      if (tasks == devices) continue;
      for (const auto& [launcher, option] : std::vector<std::pair<Launcher, std::string>>{
               {SlurmLauncher{.options =
                                  fmt::format("-N2 --gres=gpu:4 --ntasks-per-node={}", tasks)},
                "--ntasks-per-node="},
               {TorchrunLauncher{fmt::format("--nproc-per-node={}", tasks)}, "--nproc-per-node="},
               {MpiLauncher{fmt::format("--map-by ppr:{}:node", tasks)}, "ppr:"}}) {
        EXPECT_THAT(
            [&] {
              resolve_all(launcher, cluster_of({4, 4}),
                          {.devices = devices, .num_nodes = 2, .strategy = "ddp"});
            },
            ThrowsMessage<MisconfigurationError>(
                AllOf(::testing::StartsWith(std::to_string(2 * tasks)),
                      HasSubstr(fmt::format("needs {}", 2 * devices)),
                      HasSubstr(option + std::to_string(devices)))));
      }
    }
  }
}

TEST(Launchers, TasksBoundToOneGpuTogetherAreRefused) {
  EXPECT_THAT(
      [] {
        resolve_all(SlurmLauncher{.options = "-N1 --gpus=2 --ntasks-per-gpu=2"}, cluster_of({2}));
      },
      ThrowsMessage<MisconfigurationError>(AllOf(HasSubstr("4 processes"), HasSubstr("2 GPUs"))));
}

TEST(Launchers, DeviceCgroupsNumberEachTasksGpuZero) {
  const Launch tasks =
      launch(SlurmLauncher{.options = "-n2 --gpus-per-task=1", .constrain_devices = true},
             cluster_of({2}));
  EXPECT_EQ(tasks.processes[1].env.at("CUDA_VISIBLE_DEVICES"), "0");
  EXPECT_THAT(tasks.processes[1].accessible_gpus, ::testing::Optional(ElementsAre(1)));
}

TEST(Launchers, ARestartIsCountedInTheLaunchersOwnVariable) {
  const Cluster cluster = cluster_of({0});
  EXPECT_EQ(launch(SlurmLauncher{}, cluster, 2).processes[0].env.at("SLURM_RESTART_COUNT"), "2");
  EXPECT_EQ(
      launch(TorchrunLauncher{}, cluster, 2).processes[0].env.at("TORCHELASTIC_RESTART_COUNT"),
      "2");
}

TEST(Launchers, OpenPlacementAndAnUnreachableSignalAreWarnedOf) {
  EXPECT_THAT(launch(SlurmLauncher{.options = "-N2 -n4"}, cluster_of({0, 0})).warnings,
              Contains(Field(&Warning::code, "placement_unspecified")));
  EXPECT_THAT(
      launch(SlurmLauncher{.options = "--signal=USR1@90", .srun = false}, cluster_of({0})).warnings,
      Contains(Field(&Warning::code, "signal_unreachable")));
}

TEST(Launchers, WhatWouldNeverStartIsRefusedWithItsCause) {
  for (const auto& [launcher, cause] : std::vector<std::pair<Launcher, std::string>>{
           {TorchrunLauncher{"--nnodes=3"}, "waits for --nnodes=3, but runs only 2 times"},
           {TorchrunLauncher{"--node-rank=0"}, "node ranks [1] are missing, and [0] duplicated"},
           {TorchrunLauncher{"--master-addr=localhost"}, "never meet"},
           {TorchrunLauncher{"--standalone"}, "2 separate jobs"},
           {TorchrunLauncher{"--nproc-per-nod=2 --nprocs=2"}, "no option --nprocs"},
           {TorchrunLauncher{"--nproc-per-node=60000"}, "above the limit"},
           {KubeflowLauncher{.workers = 2}, "3 pods"},
           {MpiLauncher{"--host n0,n1 -n 3"}, "not enough slots"},
           {SlurmLauncher{.options = "--ntasks=99999999999"}, "above the limit"},
           {SlurmLauncher{.options = "--time=2h"}, "sbatch refuses --time=2h"},
           {ManualLauncher{{{.node = 2}}}, "node 2"}}) {
    EXPECT_THAT([&] { launch(launcher, cluster_of({2, 2})); },
                ThrowsMessage<MisconfigurationError>(HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace lockstep::test
