// Launches in the simulator: rendezvous, which GPUs get touched, and what reaches the Trainer.

#include <fstream>

#include <gmock/gmock.h>

#include "lockstep/framework/host/forwarding_host.h"
#include "lockstep/framework/lockstep.h"
#include "lockstep/mocks/gpu/visible_devices.h"
#include "lockstep/testing/gates.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/ranks.h"
#include "lockstep/testing/run.h"
#include "lockstep/testing/scratch_folder.h"

namespace lockstep::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Regression : public Module {
 public:
  at::Tensor training_step(const Batch& batch, int64_t /*index*/) override {
    return layer_(batch["x"]).square().mean();
  }
  Optimizers configure_optimizers() override { return torch::optim::SGD(parameters(), 0.1); }
  std::optional<DataLoader> train_dataloader() override {
    return DataLoader(Batch{{"x", torch::arange(32.0F).view({16, 2}) / 32}});
  }

 private:
  torch::nn::Linear layer_ = register_module("layer", torch::nn::Linear(2, 1));
};

void fit(TrainerOptions options) {
  options.max_steps = 2;
  Regression model;
  Trainer(std::move(options)).fit(model);
}

/// Processes of a job of `world_size`, each given as its node and rank.
Report meet(int world_size, const std::vector<std::pair<int, int>>& processes,
            const std::string& address = "node0") {
  ManualLauncher launcher;
  for (const auto& [node, rank] : processes) {
    launcher.processes.push_back({.node = node, .env = {{"RANK", std::to_string(rank)}}});
  }
  return run({.nodes = 2, .launcher = launcher}, [&] {
    Host& host = current_host();
    host.init_process_group({.rank = std::stoi(host.env("RANK").value_or("")),
                             .world_size = world_size,
                             .main_address = address});
  });
}

TEST(Rendezvous, ListsMissingAndDuplicateRanks) {
  EXPECT_THAT(meet(4, {{0, 0}, {0, 1}, {1, 1}}),
              EndedIn(Outcome::kMisconfigured, AllOf(ContainsRegex("missing +ranks 2-3"),
                                                     ContainsRegex("duplicate +rank 1"))));
}

TEST(Rendezvous, TwoRankZerosAreNamedOnAnyNodes) {
  EXPECT_THAT(
      meet(2, {{0, 0}, {1, 0}}),
      EndedIn(Outcome::kMisconfigured, AllOf(ContainsRegex("missing +rank 1"),
                                             HasSubstr("node0 and node1 both run a rank 0"))));
  EXPECT_THAT(meet(2, {{0, 0}, {0, 0}}),
              EndedIn(Outcome::kMisconfigured, AllOf(ContainsRegex("missing +rank 1"),
                                                     HasSubstr("Port 29500 on node0 is held"))));
}

TEST(Rendezvous, TheAddressMustBeRankZeros) {
  EXPECT_THAT(meet(2, {{0, 0}, {1, 1}}), Completed());
  EXPECT_THAT(meet(2, {{0, 0}, {1, 1}}, "node1"),
              EndedIn(Outcome::kMisconfigured, HasSubstr("Set MASTER_ADDR to node0")));
  EXPECT_THAT(meet(2, {{0, 0}, {1, 1}}, "localhost"),
              EndedIn(Outcome::kMisconfigured, HasSubstr("2 different places")));
}

TEST(Rendezvous, TwoJobsOnOneHostPickDifferentPorts) {
  ManualLauncher jobs{
      {{.env = {{"CUDA_VISIBLE_DEVICES", "0,1"}}}, {.env = {{"CUDA_VISIBLE_DEVICES", "2,3"}}}}};
  const auto program = [] {
    fit({.strategy = "ddp", .logger = false, .enable_checkpointing = false});
  };
  EXPECT_THAT(run({.gpus_per_node = 7, .launcher = jobs}, program), Completed());
  EXPECT_THAT(
      run({.gpus_per_node = 7, .env = {{"MASTER_PORT", "12910"}}, .launcher = jobs}, program),
      EndedIn(Outcome::kMisconfigured, AllOf(HasSubstr("12910"), HasSubstr("MASTER_PORT"))));
}

TEST(Script, OneThatIsRefusedKeepsTheWarningsThatSayWhy) {
  const ScratchFolder folder;
  const auto script = folder.path() / "job.sh";
  std::ofstream(script) << "#!/bin/bash\nset -e\n#SBATCH --nodes=2\nsrun --nodes=2 ./train\n";
  EXPECT_THAT(run({.nodes = 2, .launcher = SlurmLauncher{.script = script}}, [] {}),
              AllOf(EndedIn(Outcome::kMisconfigured, HasSubstr("job.sh:4:")),
                    HasFinding("ignored_directive", HasSubstr("job.sh:3:"))));
}

TEST(Gather, GivesNothingToRanksOffTheRoot) {
  EXPECT_THAT(run_ranks({.world_size = 4},
                        [](const Communicator& ranks) {
                          EXPECT_EQ(ranks.gather_values(current_host().host_name()).size(),
                                    ranks.rank() == 0 ? 4 : 0);
                        }),
              Completed());
}

TEST(Gpus, PodsWithoutTorchrunLeaveMostIdle) {
  const Report report = run({.nodes = 2, .gpus_per_node = 8, .launcher = KubeflowLauncher{}},
                            [] { fit({.strategy = "ddp"}); });
  EXPECT_THAT(report,
              HasFinding("idle_gpus", HasSubstr("16 GPUs allocated, 2 ranks, 14 GPUs idle")));
  EXPECT_THAT(report,
              HasFinding("idle_gpus", HasSubstr("torchrun with --nproc-per-node=8 in each pod")));
}

TEST(Gpus, ABarrierThatGuessesItsDeviceIsNamedWithTheOwner) {
  const Report report =
      run({.gpus_per_node = 4, .launcher = TorchrunLauncher{"--nproc-per-node=2"}}, [] {
        const int rank = std::stoi(current_host().env("RANK").value_or(""));
        const auto group =
            current_host().init_process_group({.backend = "nccl", .rank = rank, .world_size = 2});
        group->barrier()->wait();
        const at::Device own(rank == 0 ? "cuda:1" : "cuda:3");
        Communicator(group, own).all_reduce(torch::ones({1}, own));
      });
  EXPECT_THAT(report,
              HasFinding("foreign_gpu",
                         AllOf(HasSubstr("ranks 0-1 created a context on GPUs 0-1"),
                               HasSubstr("during barrier"),
                               HasSubstr("Rank 0 owns GPU 1, and GPU 0 belongs to no rank"))));
}

TEST(Gpus, ALoopWithoutTheTrainerIsReportedOnTheGpuOfItsCollectives) {
  for (const RunMode mode : {RunMode::kSim, RunMode::kProcess}) {
    const Report report =
        run({.mode = mode, .gpus_per_node = 4, .env = {{"CUDA_VISIBLE_DEVICES", "2,3"}}}, [] {
          const at::Device own("cuda:1");
          Communicator(current_host().init_process_group({.backend = "nccl"}), own)
              .all_reduce(torch::ones({1}, own));
        });
    ASSERT_THAT(report, Completed());
    EXPECT_EQ(report.rank(0).device, "cuda:1");
    EXPECT_EQ(report.rank(0).physical_gpu, 3);
  }
}

TEST(Gpus, TheTrainerMakesOneContextOnEach) {
  const Report report =
      run({.gpus_per_node = 8, .launcher = TorchrunLauncher{"--standalone --nproc-per-node=8"}},
          [] { fit({.strategy = "ddp"}); });
  ASSERT_THAT(report, Completed());
  for (int rank = 0; rank < 8; ++rank) EXPECT_THAT(report.rank(rank), UsedOnlyGpu(rank));
  EXPECT_THAT(report.findings, IsEmpty());
}

TEST(Gpus, LoadingRankZerosTensorWithoutRemappingIsAFinding) {
  const auto load = [](bool remap) {
    return run_ranks({.world_size = 4, .backend = "nccl"}, [&](const Communicator& ranks) {
      std::stringstream file;
      if (ranks.rank() == 0) torch::save(torch::ones({2}, ranks.device()), file);
      file.str(ranks.broadcast_text(file.str()));
      at::Tensor loaded;
      torch::load(loaded, file, remap ? std::optional(ranks.device()) : std::nullopt);
    });
  };
  EXPECT_THAT(load(false),
              HasFinding("foreign_gpu", AllOf(HasSubstr("ranks 1-3 created a context on GPU 0"),
                                              HasSubstr("GPU 0 belongs to rank 0"))));
  EXPECT_THAT(load(true), AllOf(Completed(), ::testing::Not(HasFinding("foreign_gpu"))));
}

TEST(Gpus, AreCountedWhenNamedByUuid) {
  for (const std::string& value :
       {gpu_uuid(0), gpu_uuid(0).substr(0, 12), std::string("MIG-aaaaaaaa,MIG-aaaaaaab")}) {
    int count = 0;
    run({.gpus_per_node = 2, .env = {{"CUDA_VISIBLE_DEVICES", value}}},
        [&] { count = current_host().gpu_count(); });
    EXPECT_EQ(count, 1) << value;
  }
}

TEST(Gpus, WorkersThatAllSeeTheSameOneAreRefused) {
  EXPECT_THAT(run({.gpus_per_node = 2,
                   .env = {{"CUDA_VISIBLE_DEVICES", "1"}},
                   .launcher = TorchrunLauncher{"--nproc-per-node=2"}},
                  [] { fit({.strategy = "ddp"}); }),
              EndedIn(Outcome::kMisconfigured, HasSubstr("both use GPU 1")));
}

LOCKSTEP_GPU_TEST(Trainer, SeveralGpusAndNoStrategyWarnAndTrain, /*gpus=*/2) {
  const Report report = run({.gpus_per_node = 2}, [] { fit({.gpus = 2}); });
  EXPECT_THAT(report, AllOf(Completed(), HasEqualReplicas(),
                            HasFinding("default_strategy", HasSubstr("ddp is used"))));
  EXPECT_EQ(report.rank(1).steps, 2);
}

template <typename Base>
void expect_own_objects_are_used() {
  struct OwnAccelerator : CpuAccelerator {
    void setup_device(c10::Device /*device*/) override { used = true; }
    bool used = false;
  };
  struct OwnPrecision : Precision {
    void update_scale() override { ++steps; }
    int steps = 0;
  };
  struct OwnStrategy : Base {
    void optimizer_step(torch::optim::Optimizer& optimizer) override {
      ++steps;
      Base::optimizer_step(optimizer);
    }
    int steps = 0;
  };
  const auto program = [] {
    const auto accelerator = std::make_shared<OwnAccelerator>();
    const auto strategy = std::make_shared<OwnStrategy>();
    const auto precision = std::make_shared<OwnPrecision>();
    Trainer trainer(
        {.accelerator = accelerator, .strategy = strategy, .precision = precision, .max_steps = 2});
    EXPECT_EQ(&trainer.accelerator(), accelerator.get());
    EXPECT_EQ(&trainer.strategy(), strategy.get());
    EXPECT_EQ(&trainer.precision(), precision.get());
    Regression model;
    trainer.fit(model);
    EXPECT_TRUE(accelerator->used);
    EXPECT_EQ(strategy->steps, 2);
    EXPECT_EQ(precision->steps, 2);
  };
  EXPECT_THAT(run({.env = {{"SLURM_NTASKS", "2"}, {"SLURM_JOB_NAME", "train"}}}, program),
              Completed());
}

TEST(Trainer, UsesAUsersOwnObjectsAmidIncompleteSlurmVariables) {
  expect_own_objects_are_used<SingleDeviceStrategy>();
  expect_own_objects_are_used<DdpStrategy>();
}

TEST(Trainer, ACallbackSeesThePlanWithoutAnyConnection) {
  struct Seen {
    Plan plan;
  };
  struct ThrowPlan : Callback {
    void on_fit_start() override { throw Seen{job().plan()}; }
  };
  struct Unconnected : ForwardingHost {
    MOCK_METHOD(ProcessGroupPtr, init_process_group, (const ProcessGroupOptions&), (override));
    MOCK_METHOD(void, relaunch, (const std::vector<Child>&), (override));
  };
  struct Own : ClusterEnvironment {
    std::string name() const override { return "own"; }
    ClusterFacts read(const Machine& /*machine*/) const override {
      return {.creates_processes_externally = true, .local_rank = 1};
    }
  };
  const Variables slurm = {{"SLURM_NTASKS", "2"},
                           {"SLURM_JOB_NAME", "train"},
                           {"SLURM_NODEID", "0"},
                           {"SLURM_PROCID", "1"},
                           {"SLURM_LOCALID", "1"}};
  const Variables torchrun = {{"WORLD_SIZE", "2"},
                              {"LOCAL_WORLD_SIZE", "2"},
                              {"RANK", "1"},
                              {"LOCAL_RANK", "1"},
                              {"GROUP_RANK", "0"}};
  const Variables kubeflow = {{"KUBERNETES_PORT", "tcp://127.0.0.1:443"},
                              {"MASTER_ADDR", "node0"},
                              {"MASTER_PORT", "500"},
                              {"WORLD_SIZE", "20"},
                              {"RANK", "1"}};

  for (const auto& [name, env, devices] : {std::tuple{std::string("slurm"), slurm, 2},
                                           {"torchrun", torchrun, 2},
                                           {"kubeflow", kubeflow, 1},
                                           {"own", slurm, 2}}) {
    for (const char* strategy : {"ddp", "ddp_cpu"}) {
      Plan plan;
      const Report report = run({.gpus_per_node = 2, .env = env}, [&] {
        Unconnected host;
        EXPECT_CALL(host, init_process_group).WillOnce(::testing::Return(ProcessGroupPtr()));
        EXPECT_CALL(host, relaunch).Times(0);
        const ScopedHost scope(host);
        try {
          fit({.devices = devices,
               .strategy = strategy,
               .environment = name == "own" ? std::make_shared<Own>() : nullptr,
               .callbacks = {std::make_shared<ThrowPlan>()}});
        } catch (const Seen& seen) {
          plan = seen.plan;
        }
      });
      EXPECT_THAT(report, Completed());
      EXPECT_EQ(plan.environment, name);
      EXPECT_EQ(plan.strategy.name, "ddp");
      EXPECT_EQ(plan.placement.local_rank, devices - 1);
    }
  }
}

TEST(NumNodes, IsBlamedUnderEveryLauncherThatUsedAnotherNumber) {
  ManualLauncher manual;
  for (int rank = 0; rank < 4; ++rank) {
    manual.processes.push_back({.node = rank / 2,
                                .env = {{"RANK", std::to_string(rank)},
                                        {"LOCAL_RANK", std::to_string(rank % 2)},
                                        {"WORLD_SIZE", "4"},
                                        {"LOCAL_WORLD_SIZE", "2"},
                                        {"MASTER_ADDR", "node0"}}});
  }
  for (const Launcher& launcher : std::vector<Launcher>{
           MpiLauncher{"-np 4 --map-by ppr:2:node"},
           SlurmLauncher{"-N2 --ntasks-per-node=2 --gres=gpu:2"},
           TorchrunLauncher{"--nnodes=2 --nproc-per-node=2"}, LsfLauncher{.tasks_per_node = 2},
           KubeflowLauncher{.torchrun = "--nproc-per-node=2"}, manual}) {
    const auto with = [&](const Devices& devices, int nodes) {
      return run({.nodes = 2, .gpus_per_node = 2, .launcher = launcher},
                 [&] { fit({.devices = devices, .num_nodes = nodes, .strategy = "ddp"}); });
    };
    const auto blamed =
        EndedIn(Outcome::kMisconfigured, HasSubstr("started the job on 2 nodes. Remove num_nodes"));
    EXPECT_THAT(with(2, 1), blamed);
    EXPECT_THAT(with(2, 3), blamed);
    EXPECT_THAT(with({}, 1), blamed);
    EXPECT_THAT(with({}, 4), blamed);
    EXPECT_THAT(with(2, 2), Completed());
  }
}

TEST(Gpus, IdsOfTheMachineAreRefusedWithTheirNumbersUnderCudaVisibleDevices) {
  const Report report = run({.gpus_per_node = 8, .env = {{"CUDA_VISIBLE_DEVICES", "6,7"}}},
                            [] { fit({.devices = {6, 7}, .strategy = "ddp"}); });
  EXPECT_THAT(report, EndedIn(Outcome::kMisconfigured, AllOf(HasSubstr("CUDA_VISIBLE_DEVICES=6,7"),
                                                             HasSubstr("are now 0 and 1"))));
}

TEST(Gpus, ThatAreIdleAreOneFinding) {
  const Report report =
      run({.nodes = 2, .gpus_per_node = 4, .launcher = SlurmLauncher{"-N2 -n2 --gres=gpu:4"}},
          [] { fit({.strategy = "ddp"}); });
  EXPECT_EQ(std::ranges::count(report.findings, "idle_gpus", &Finding::code), 1) << report;
}

}  // namespace
}  // namespace lockstep::test
