#include "lockstep/tools/capture_command.h"

#include <sstream>

#include <gmock/gmock.h>

#include "lockstep/mocks/launchers/fake_machine.h"
#include "lockstep/mocks/launchers/launcher.h"
#include "lockstep/scenarios/scenario.h"
#include "lockstep/testing/matchers.h"
#include "lockstep/testing/reference/reference.h"

namespace lockstep::test {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string captured(const Machine& machine, const tools::CaptureOptions& options = {}) {
  std::ostringstream out;
  std::ostringstream err;
  tools::capture(options, machine, out, err);
  return out.str();
}

Report replay(const Machine& machine, const tools::CaptureOptions& options = {}) {
  return run_scenario(parse_scenario(captured(machine, options))).report;
}

FakeMachine machine_of(const json& process) {
  return FakeMachine(0, process["env"].get<Variables>());
}

json recorded(const std::string& launcher, const std::string& name) {
  const json cases = read_reference(launcher)["cases"];
  json processes;
  for (const json& each : cases) {
    if (each["name"].get<std::string>() == name) processes = each["processes"];
  }
  if (processes.size() > 1 && processes[0]["role"] == "batch") processes.erase(0);
  return processes;
}

TEST(Capture, ReproducesRecordedSlurmStepsFromAnyTask) {
  for (const char* name :
       {"nodes_only", "nodes_and_ntasks", "nodes_and_ntasks_per_node", "gpus_per_task",
        "gpus_per_task_bind_none", "gpu_bind_map_gpu", "uneven_7_on_3", "cyclic",
        "ntasks_3_below_nodes_times_ntasks_per_node", "nodelist_out_of_order"}) {
    const json tasks = recorded("slurm", name);
    for (const json& task : {tasks.front(), tasks.back()}) {
      SCOPED_TRACE(name + ("\n" + captured(machine_of(task), {.any_rank = true})));
      const Report report = replay(machine_of(task), {.any_rank = true});
      ASSERT_THAT(report, Completed());
      ASSERT_EQ(report.world_size, tasks.size());
      EXPECT_EQ(report.main_port,
                15000 + std::stoi(task["env"]["SLURM_JOB_ID"].get<std::string>()));
      for (const RankReport& rank : report.ranks) {
        const Variables env = machine_of(tasks[rank.rank]).variables;
        EXPECT_EQ(rank.host, env.at("SLURMD_NODENAME"));
        EXPECT_EQ(std::to_string(rank.local_rank), env.at("SLURM_LOCALID"));
        EXPECT_EQ(rank.physical_gpu.has_value(), env.contains("SLURM_GPUS_ON_NODE"));
      }
    }
  }
}

TEST(Capture, ReproducesRecordedTorchrunAndMpirunLaunches) {
  for (const std::string launcher : {"torchrun", "mpirun"}) {
    const json cases = read_reference(launcher)["cases"];
    for (const json& each : cases) {
      const json& processes = each["processes"];
      const FakeMachine machine = machine_of(processes[0]);
      SCOPED_TRACE(captured(machine));
      const Report report = replay(machine);
      ASSERT_THAT(report, Completed());
      EXPECT_EQ(report.environment, launcher == "mpirun" ? "mpi" : launcher);
      EXPECT_EQ(std::to_string(report.world_size),
                machine.env(launcher == "mpirun" ? "OMPI_COMM_WORLD_SIZE" : "WORLD_SIZE"));
      if (launcher == "mpirun") continue;
      EXPECT_EQ(std::to_string(report.main_port), machine.env("MASTER_PORT"));
      for (const RankReport& rank : report.ranks) {
        EXPECT_EQ(std::to_string(rank.node_rank),
                  machine_of(processes[rank.rank]).env("GROUP_RANK"));
      }
    }
  }
}

TEST(Capture, ReproducesLaunchesOnSeveralHosts) {
  const Cluster cluster{.nodes = {{"a", 2}, {"b", 2}}};
  for (const auto& [launcher, environment, world_size] :
       std::vector<std::tuple<Launcher, std::string, int>>{
           {KubeflowLauncher{}, "kubeflow", 2},
           {KubeflowLauncher{.torchrun = ""}, "torchrun", 4},
           {MpiLauncher{}, "mpi", 4},
           {MpiLauncher{"-n 3"}, "mpi", 3},
           {LsfLauncher{}, "lsf", 4}}) {
    const Launch started = launch(launcher, cluster);
    FakeMachine machine(2, started.processes[0].env);
    machine.host = "a";
    machine.files = started.files;
    SCOPED_TRACE(captured(machine));
    const Report report = replay(machine);
    ASSERT_THAT(report, Completed());
    EXPECT_EQ(report.environment, environment);
    EXPECT_EQ(report.world_size, world_size);
    EXPECT_EQ(report.ranks.back().node_rank, 1);
  }
}

TEST(Capture, ABrokenLaunchFailsTheSameWay) {
  EXPECT_THAT(replay(machine_of(recorded("slurm", "no_srun")[0])),
              EndedIn(Outcome::kMisconfigured, HasSubstr("Put srun before")));
  EXPECT_THAT(replay(machine_of(recorded("slurm", "ntasks_1_with_ntasks_per_node_2")[0])),
              EndedIn(Outcome::kMisconfigured, HasSubstr("--ntasks=1 overrides")));
  EXPECT_THAT(
      replay(machine_of(recorded("slurm", "nodes_and_ntasks_per_node")[0]), {.devices = "1"}),
      EndedIn(Outcome::kMisconfigured, HasSubstr("needs 2")));
  EXPECT_THAT(replay(FakeMachine(2, {{"MASTER_PORT", "a: [b # c"}})),
              EndedIn(Outcome::kMisconfigured, HasSubstr("MASTER_PORT=\"a: [b # c\"")));
}

TEST(Capture, WithoutALauncherKeepsTheVisibleGpus) {
  EXPECT_EQ(replay(FakeMachine(0, {{"CUDA_VISIBLE_DEVICES", "3,1"}})).rank(0).physical_gpu, 3);
  EXPECT_EQ(replay(FakeMachine(0, {{"CUDA_VISIBLE_DEVICES", "GPU-0f3c,GPU-77aa"}})).world_size, 2);
}

TEST(Capture, KeepsNoOtherVariable) {
  for (FakeMachine machine : {machine_of(recorded("slurm", "uneven_7_on_3")[0]),
                              machine_of(recorded("torchrun", "static_uneven_agents")[0]),
                              FakeMachine(0, {{"NODE_RANK", "malformed"}})}) {
    for (const char* name :
         {"HF_TOKEN", "SLURM_JWT", "SLURM_JOB_NAME", "SLURM_JOB_ACCOUNT", "PET_RDZV_CONF",
          "OMPI_MCA_orte_precondition_transports", "KUBERNETES_PORT", "NCCL_COMM_ID"}) {
      machine.variables[name] = "private";
    }
    if (machine.env("TORCHELASTIC_RUN_ID")) machine.variables["TORCHELASTIC_RUN_ID"] = "private";
    EXPECT_THAT(captured(machine), AllOf(HasSubstr("env:"), Not(HasSubstr("private"))));
  }
}

TEST(Capture, OnlyRankZeroPrints) {
  EXPECT_EQ(captured(machine_of(recorded("slurm", "cyclic")[1])), "");
  EXPECT_EQ(captured(machine_of(recorded("torchrun", "in_batch_without_srun")[1])), "");
}

}  // namespace
}  // namespace lockstep::test
