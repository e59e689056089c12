#include "lockstep/framework/plan/resolve.h"

#include <gmock/gmock.h>

#include "lockstep/mocks/launchers/fake_machine.h"

namespace lockstep {
namespace {

using test::FakeMachine;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

Variables sparse_slurm() {
  return {{"SLURM_NTASKS", "2"},
          {"SLURM_JOB_NAME", "train"},
          {"SLURM_NODEID", "0"},
          {"SLURM_PROCID", "1"},
          {"SLURM_LOCALID", "1"}};
}

Variables sparse_torchrun() {
  return {{"WORLD_SIZE", "2"},
          {"LOCAL_WORLD_SIZE", "2"},
          {"RANK", "1"},
          {"LOCAL_RANK", "1"},
          {"GROUP_RANK", "0"}};
}

Variables sparse_kubeflow() {
  return {{"KUBERNETES_PORT", "tcp://127.0.0.1:443"},
          {"MASTER_ADDR", "job-master-0"},
          {"MASTER_PORT", "500"},
          {"WORLD_SIZE", "20"},
          {"RANK", "1"}};
}

std::string refusal(const Request& request, const Machine& machine) {
  try {
    resolve(request, machine);
  } catch (const MisconfigurationError& error) {
    return error.what();
  }
  return "(accepted)";
}

class OwnEnvironment : public ClusterEnvironment {
 public:
  explicit OwnEnvironment(ClusterFacts facts) : facts_(std::move(facts)) {}
  std::string name() const override { return "own"; }
  ClusterFacts read(const Machine& /*machine*/) const override { return facts_; }

 private:
  ClusterFacts facts_;
};

TEST(Resolve, DefaultsToOneCpuWithoutGpus) {
  const Plan plan = resolve({}, FakeMachine());
  EXPECT_EQ(plan.accelerator, AcceleratorKind::kCpu);
  EXPECT_EQ(plan.strategy.name, "single");
  EXPECT_EQ(plan.placement.world_size, 1);
  EXPECT_THAT(plan.warnings, IsEmpty());
}

TEST(Resolve, ZeroGpusGivesNoRootGpuEvenWithDdp) {
  for (const int gpus : {0, 16}) {
    for (const char* strategy : {"auto", "ddp"}) {
      const Plan plan = resolve({.gpus = 0, .strategy = strategy}, FakeMachine(gpus));
      EXPECT_EQ(plan.accelerator, AcceleratorKind::kCpu);
      EXPECT_THAT(plan.own_gpus, IsEmpty());
    }
  }
  EXPECT_THAT(resolve({.strategy = "ddp"}, FakeMachine()).node_gpus, IsEmpty());
  EXPECT_THAT(resolve({.accelerator = "cpu", .strategy = "ddp"}, FakeMachine(16)).node_gpus,
              IsEmpty());
}

TEST(Resolve, TheRootGpuIsTheFirstId) {
  const Plan two = resolve({.gpus = {1, 2}, .strategy = "ddp"}, FakeMachine(16));
  EXPECT_THAT(two.node_gpus, ElementsAre(1, 2));
  EXPECT_THAT(two.own_gpus, ElementsAre(1));
  EXPECT_THAT(resolve({.gpus = {3}}, FakeMachine(16)).own_gpus, ElementsAre(3));
}

TEST(Resolve, DdpCpuSpawnsOnTheCpu) {
  const Plan plan = resolve({.devices = 2, .strategy = "ddp_cpu"}, FakeMachine(2));
  EXPECT_EQ(plan.accelerator, AcceleratorKind::kCpu);
  EXPECT_EQ(plan.strategy.launching, Launching::kSpawn);
  EXPECT_EQ(plan.strategy.replication, Replication::kDdp);
  EXPECT_EQ(plan.environment, "local");
  EXPECT_THAT(plan.launch, SizeIs(2));
}

TEST(Resolve, OneOfTwoGpusKeepsTheNamedStrategy) {
  for (const char* strategy : {"ddp", "ddp_spawn"}) {
    const Plan plan = resolve({.gpus = 1, .strategy = strategy}, FakeMachine(2));
    EXPECT_EQ(plan.accelerator, AcceleratorKind::kGpu);
    EXPECT_EQ(plan.strategy.name, strategy);
    EXPECT_EQ(plan.environment, "local");
  }
}

TEST(Resolve, SparseSlurmAndTorchrunVariablesAreEnough) {
  for (const auto& [name, variables] :
       {std::pair{"slurm", sparse_slurm()}, {"torchrun", sparse_torchrun()}}) {
    for (const char* strategy : {"ddp", "ddp2"}) {
      const Plan plan = resolve({.gpus = 2, .strategy = strategy}, FakeMachine(2, variables));
      EXPECT_EQ(plan.environment, name);
      EXPECT_EQ(plan.strategy.name, strategy);
      EXPECT_EQ(plan.placement.local_rank, 1);
      EXPECT_THAT(plan.own_gpus, ElementsAre(1));
      EXPECT_THAT(plan.launch, IsEmpty());
    }
  }
}

TEST(Resolve, AKubeflowPodIsLocalRankZero) {
  const Plan plan = resolve({.gpus = 1, .strategy = "ddp"}, FakeMachine(1, sparse_kubeflow()));
  EXPECT_EQ(plan.environment, "kubeflow");
  EXPECT_EQ(plan.placement.local_rank, 0);
  EXPECT_EQ(plan.placement.rank, 1);
  EXPECT_EQ(plan.placement.world_size, 20);
}

TEST(Resolve, DdpCpuUnderALauncherSpawnsNothing) {
  Variables stray = sparse_slurm();
  stray["LOCAL_RANK"] = "0";
  for (const auto& [name, variables, devices] : {std::tuple{"slurm", stray, 2},
                                                 {"torchrun", sparse_torchrun(), 2},
                                                 {"kubeflow", sparse_kubeflow(), 1}}) {
    const Plan plan =
        resolve({.devices = devices, .strategy = "ddp_cpu"}, FakeMachine(2, variables));
    EXPECT_EQ(plan.environment, name);
    EXPECT_EQ(plan.accelerator, AcceleratorKind::kCpu);
    EXPECT_EQ(plan.strategy.name, "ddp");
    EXPECT_EQ(plan.placement.rank, 1);
    EXPECT_THAT(plan.launch, IsEmpty());
  }
}

TEST(Resolve, AUsersEnvironmentWinsOverAnyVariables) {
  const auto own =
      std::make_shared<OwnEnvironment>(ClusterFacts{.creates_processes_externally = true,
                                                    .global_rank = 5,
                                                    .world_size = 6,
                                                    .main_address = "own0"});
  for (const Variables& variables : {sparse_slurm(), sparse_torchrun(), sparse_kubeflow()}) {
    const Plan plan = resolve({.strategy = "ddp", .environment = own}, FakeMachine(0, variables));
    EXPECT_EQ(plan.environment, "own");
    EXPECT_EQ(plan.placement.rank, 5);
    EXPECT_EQ(plan.placement.main_address, "own0");
  }
}

TEST(Resolve, AUsersStrategyIsUsedAmidIncompleteSlurmVariables) {
  const FakeMachine machine(0, {{"SLURM_NTASKS", "2"}, {"SLURM_JOB_NAME", "train"}});
  for (const Replication replication : {Replication::kNone, Replication::kDdp}) {
    const Plan plan = resolve(
        {.own_strategy = StrategyKind{.name = "mine", .replication = replication}}, machine);
    EXPECT_EQ(plan.strategy.name, "mine");
  }
  EXPECT_THAT(refusal({.strategy = "ddp"}, machine), HasSubstr("SLURM_PROCID"));
}

TEST(Resolve, AnInteractiveProcessCannotRelaunch) {
  FakeMachine machine(2);
  machine.is_interactive = true;
  for (const std::string strategy : {"ddp", "ddp2"}) {
    EXPECT_THAT(refusal({.gpus = 2, .strategy = strategy}, machine),
                AllOf(HasSubstr("strategy=" + strategy + " "), HasSubstr("dp on GPUs"),
                      HasSubstr("ddp_cpu")));
  }
  EXPECT_EQ(resolve({.devices = 2, .strategy = "ddp_cpu"}, machine).strategy.name, "ddp_spawn");
}

TEST(Resolve, AStrategyWinsOverOneNamedAsTheAccelerator) {
  const FakeMachine machine(2);
  EXPECT_EQ(resolve({.accelerator = "ddp_spawn"}, machine).strategy.name, "ddp_spawn");
  EXPECT_EQ(resolve({.accelerator = "ddp_spawn", .strategy = "ddp_sharded"}, machine).strategy.name,
            "ddp_sharded");
}

TEST(Resolve, EachStrategyKeepsItsNameOnTwoNodes) {
  for (const int gpus : {1, 2}) {
    for (const char* strategy :
         {"ddp", "ddp_spawn", "ddp_sharded", "ddp_sharded_spawn", "deepspeed"}) {
      const Plan plan =
          resolve({.gpus = gpus, .num_nodes = 2, .strategy = strategy}, FakeMachine(gpus));
      EXPECT_EQ(plan.strategy.name, strategy);
      EXPECT_EQ(plan.placement.world_size, 2 * gpus);
    }
  }
}

TEST(Resolve, SeveralGpusAndNoStrategyWarnOfTheChoice) {
  const Plan plan = resolve({}, FakeMachine(2));
  EXPECT_EQ(plan.strategy.name, "ddp");
  EXPECT_THAT(plan.warnings, ElementsAre(AllOf(Field(&Warning::code, "default_strategy"),
                                               Field(&Warning::message, HasSubstr("ddp")))));
}

TEST(Resolve, ARelaunchedProcessTakesTheGpuOfItsLocalRank) {
  const Request request{.devices = {1, 3}, .strategy = "ddp"};
  FakeMachine parent(4);
  parent.port = 40001;
  const Plan child = resolve(request, FakeMachine(4, resolve(request, parent).launch.at(1)));
  EXPECT_EQ(child.placement.rank, 1);
  EXPECT_EQ(child.placement.main_port, 40001);
  EXPECT_THAT(child.own_gpus, ElementsAre(3));
  EXPECT_THAT(child.launch, IsEmpty());
}

TEST(Resolve, ConflictsNameBothSettings) {
  const FakeMachine machine(2);
  EXPECT_THAT(refusal({.accelerator = "cpu", .gpus = 2}, machine),
              AllOf(HasSubstr("gpus=2"), HasSubstr("CPU")));
  EXPECT_THAT(refusal({.devices = 2, .strategy = "single"}, machine),
              AllOf(HasSubstr("strategy=single"), HasSubstr("devices=2")));
  EXPECT_THAT(refusal({.accelerator = "gpu", .strategy = "ddp_cpu"}, machine),
              AllOf(HasSubstr("strategy=ddp_cpu"), HasSubstr("accelerator=gpu")));
  EXPECT_THAT(refusal({.strategy = "dpp"}, machine),
              AllOf(HasSubstr("\"dpp\""), HasSubstr("ddp_spawn")));
  EXPECT_THAT(refusal({.strategy = "single"}, FakeMachine(2, sparse_slurm())),
              AllOf(HasSubstr("strategy=single"), HasSubstr("2 processes")));
}

TEST(Resolve, TwoRanksCannotShareAGpu) {
  EXPECT_THAT(refusal({.strategy = "ddp"}, FakeMachine(1, sparse_torchrun())),
              AllOf(HasSubstr("2 processes"), HasSubstr("1 GPU"), HasSubstr("--nproc-per-node=1")));
}

TEST(SharedGpu, StandsForAsManyAsTheVariableSaysAndIsWarnedOf) {
  Variables second_rank = sparse_torchrun();
  second_rank["LOCKSTEP_SHARE_GPU"] = " 2 ";
  const Plan plan = resolve({.strategy = "ddp"}, FakeMachine(1, second_rank));
  EXPECT_THAT(plan.own_gpus, ElementsAre(0));
  EXPECT_THAT(plan.warnings, ElementsAre(Field(&Warning::code, "shared_gpu")));

  const Variables three{{"LOCKSTEP_SHARE_GPU", "3"}};
  EXPECT_THAT(resolve({.strategy = "ddp"}, FakeMachine(1, three)).launch, SizeIs(3));
  EXPECT_THAT(resolve({.strategy = "dp"}, FakeMachine(2, three)).own_gpus, ElementsAre(0, 0, 0));
  EXPECT_THAT(resolve({}, FakeMachine(0, three)).warnings, IsEmpty());
}

TEST(SharedGpu, IsOffUnlessItIsAskedFor) {
  const auto on_two = [](const char* value) {
    return [value] {
      resolve({.devices = 2, .strategy = "ddp"}, FakeMachine(1, {{"LOCKSTEP_SHARE_GPU", value}}));
    };
  };
  for (const char* off : {"", "0"}) EXPECT_THROW(on_two(off)(), MisconfigurationError);
  for (const char* bad : {"yes", "-1", "65"}) {
    EXPECT_THAT(on_two(bad), ::testing::ThrowsMessage<MisconfigurationError>(
                                 AllOf(HasSubstr("LOCKSTEP_SHARE_GPU"), HasSubstr(bad))));
  }
}

}  // namespace
}  // namespace lockstep
