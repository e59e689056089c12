#include "lockstep/framework/cluster/environments.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "lockstep/mocks/launchers/fake_machine.h"

namespace lockstep {
namespace {

using test::FakeMachine;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

Variables with(Variables base, Variables changes) {
  changes.merge(base);
  return changes;
}

Variables slurm() {
  return {{"SLURM_JOB_ID", "4321"},     {"SLURM_STEP_ID", "0"},
          {"SLURM_NTASKS", "5"},        {"SLURM_PROCID", "4"},
          {"SLURM_LOCALID", "0"},       {"SLURM_NODEID", "2"},
          {"SLURM_NODELIST", "n[1-3]"}, {"SLURM_STEP_TASKS_PER_NODE", "2(x2),1"}};
}

Variables torchrun() {
  return {{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "3"}, {"LOCAL_RANK", "1"}, {"WORLD_SIZE", "4"}};
}

Variables kubeflow() {
  return {{"KUBERNETES_PORT", "tcp://127.0.0.1:443"},
          {"MASTER_ADDR", "job-master-0"},
          {"MASTER_PORT", "23456"},
          {"WORLD_SIZE", "2"},
          {"RANK", "1"}};
}

Variables mpi(int rank, int local_rank) {
  return {{"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
          {"OMPI_COMM_WORLD_RANK", std::to_string(rank)},
          {"OMPI_COMM_WORLD_LOCAL_RANK", std::to_string(local_rank)},
          {"OMPI_COMM_WORLD_NODE_RANK", std::to_string(local_rank)}};
}

std::string detected(Variables variables) {
  return detect_environment(FakeMachine(0, std::move(variables)))->name();
}

ClusterFacts facts_of(Variables variables) {
  const FakeMachine machine(0, std::move(variables));
  return detect_environment(machine)->read(machine);
}

std::vector<std::string> requeue_command(Variables variables) {
  const FakeMachine machine(0, std::move(variables));
  return detect_environment(machine)->requeue_command(machine);
}

TEST(Detection, TheInnermostLauncherWins) {
  EXPECT_EQ(detected({}), "local");
  EXPECT_EQ(detected(slurm()), "slurm");
  EXPECT_EQ(detected(kubeflow()), "kubeflow");
  EXPECT_EQ(detected(with(slurm(), mpi(0, 0))), "mpi");
  EXPECT_EQ(detected(with(slurm(), torchrun())), "torchrun");
  EXPECT_EQ(detected(with(kubeflow(), torchrun())), "torchrun");
  EXPECT_EQ(detected(with(mpi(0, 0), torchrun())), "torchrun");
}

TEST(Detection, AnInteractiveAllocationIsLocalUntilAFurtherSrun) {
  const Variables shell = with(slurm(), {{"SLURM_JOB_NAME", "interactive"}});
  EXPECT_EQ(detected(shell), "local");
  EXPECT_EQ(detected(with(shell, {{"SLURM_STEP_NUM_TASKS", "5"}})), "slurm");
}

TEST(Variables, AMalformedOneIsNamedWithItsValue) {
  struct Case {
    Variables launcher;
    std::string name;
    std::string value;
  };
  for (const auto& [launcher, name, value] :
       std::vector<Case>{{{}, "NODE_RANK", "one"},
                         {{}, "MASTER_PORT", "65536"},
                         {{}, "MASTER_ADDR", "n1:29500"},
                         {{}, "MASTER_ADDR", "n[1-3]"},
                         {slurm(), "SLURM_PROCID", "-1"},
                         {slurm(), "SLURM_NTASKS", "5.0"},
                         {slurm(), "SLURM_JOB_ID", "12x"},
                         {slurm(), "SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
                         {torchrun(), "WORLD_SIZE", "0"},
                         {torchrun(), "RANK", "99999999999"},
                         {kubeflow(), "WORLD_SIZE", ""},
                         {mpi(0, 0), "OMPI_COMM_WORLD_LOCAL_RANK", "x"}}) {
    EXPECT_THAT(
        [&] { facts_of(with(launcher, {{name, value}})); },
        ThrowsMessage<MisconfigurationError>(HasSubstr(fmt::format("{}=\"{}\"", name, value))));
  }
  EXPECT_THAT(
      [] { facts_of(with(slurm(), {{"SLURM_NODELIST", "n[1-"}})); },
      ThrowsMessage<MisconfigurationError>(::testing::ContainsRegex("SLURM_NODELIST.*n\\[1-")));
}

TEST(Variables, BlanksAndACarriageReturnAroundAValueAreDropped) {
  const ClusterFacts facts =
      facts_of({{"MASTER_ADDR", " n1\r"}, {"MASTER_PORT", "29500\r"}, {"NODE_RANK", " 2 "}});
  EXPECT_EQ(facts.main_address, "n1");
  EXPECT_EQ(facts.main_port, 29500);
  EXPECT_EQ(facts.node_rank, 2);
}

TEST(Slurm, ReadsItsOwnNodesShareOfUnevenTasks) {
  EXPECT_EQ(facts_of(slurm()).local_world_size, 1);
  EXPECT_EQ(facts_of(with(slurm(), {{"SLURM_NODEID", "1"}})).local_world_size, 2);
}

TEST(Slurm, AStepOnSomeNodesMeetsOnItsOwnFirst) {
  EXPECT_EQ(facts_of(slurm()).main_address, "n1");
  EXPECT_EQ(facts_of(with(slurm(), {{"SLURM_STEP_NODELIST", "n[2-4]"}})).main_address, "n2");
}

TEST(Slurm, RequeuesTheJobOrOneTaskOfAnArray) {
  EXPECT_THAT(requeue_command(slurm()), ElementsAre("scontrol", "requeue", "4321"));
  EXPECT_THAT(requeue_command(with(slurm(), torchrun())),
              ElementsAre("scontrol", "requeue", "4321"));
  EXPECT_THAT(requeue_command(
                  with(slurm(), {{"SLURM_ARRAY_JOB_ID", "4300"}, {"SLURM_ARRAY_TASK_ID", "7"}})),
              ElementsAre("scontrol", "requeue", "4300_7"));
  EXPECT_THAT(requeue_command(torchrun()), IsEmpty());
  EXPECT_THAT(requeue_command({}), IsEmpty());
}

TEST(Mpi, TheNodeRankFollowsFromTheRanksInEitherMapping) {
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(facts_of(mpi(rank, rank % 2)).node_rank, rank / 2) << "by slot";
    EXPECT_EQ(facts_of(mpi(rank, rank / 2)).node_rank, rank % 2) << "by node";
  }
}

TEST(Mpi, SeveralNodesNeedAnAddress) {
  EXPECT_THAT(facts_of(mpi(2, 0)).obstacle, HasSubstr("-x MASTER_ADDR="));
  const ClusterFacts facts = facts_of(
      with(mpi(2, 0), {{"OMPI_MCA_orte_hnp_uri", "65536.0;tcp://192.0.2.1,192.0.2.9:34911"}}));
  EXPECT_EQ(facts.main_address, "192.0.2.1");
  EXPECT_THAT(facts.obstacle, IsEmpty());
}

TEST(Lsf, ReadsARankFileWithDosLineEndsOnAHostWithADomain) {
  FakeMachine machine(0, {{"LSB_JOBID", "7"},
                          {"LSB_DJOB_RANKFILE", "hosts"},
                          {"JSM_NAMESPACE_SIZE", "4"},
                          {"JSM_NAMESPACE_RANK", "2"},
                          {"JSM_NAMESPACE_LOCAL_RANK", "0"}});
  machine.host = "b.example";
  EXPECT_THAT([&] { LsfEnvironment().read(machine); },
              ThrowsMessage<MisconfigurationError>(HasSubstr("LSB_DJOB_RANKFILE=\"hosts\"")));
  machine.files["hosts"] = "launch\r\na\r\na\r\nb\r\nb\r\n\r\n";
  const ClusterFacts facts = LsfEnvironment().read(machine);
  EXPECT_EQ(facts.main_address, "a");
  EXPECT_EQ(facts.node_rank, 1);
  EXPECT_EQ(facts.num_nodes, 2);
}

TEST(Torchrun, NotesSlurmsRanksOnlyWhereItsTasksAreNotTheAgents) {
  const Variables first = with(torchrun(), {{"RANK", "0"}, {"GROUP_WORLD_SIZE", "2"}});
  EXPECT_THAT(facts_of(with(first, {{"SLURM_NTASKS", "2"}})).warnings, IsEmpty());
  EXPECT_THAT(facts_of(with(first, {{"SLURM_NTASKS", "1"}})).warnings, IsEmpty());
  EXPECT_EQ(facts_of(with(first, {{"SLURM_NTASKS", "4"}})).warnings.at(0).code,
            "outer_launcher_ignored");
}

TEST(DeepSpeed, ItsRanksWinOverThoseOfSlurm) {
  const ClusterFacts facts = facts_of(with(slurm(), {{"RANK", "3"},
                                                     {"LOCAL_RANK", "1"},
                                                     {"WORLD_SIZE", "4"},
                                                     {"LOCAL_SIZE", "2"},
                                                     {"CROSS_RANK", "1"},
                                                     {"CROSS_SIZE", "2"}}));
  EXPECT_EQ(facts.global_rank, 3);
  EXPECT_EQ(facts.node_rank, 1);
  EXPECT_EQ(facts.local_world_size, 2);
}

TEST(Mpi, HydrasRanksMeetOnSlurmsFirstHost) {
  const Variables pmi = {{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}};
  EXPECT_EQ(detected(with(slurm(), pmi)), "slurm");
  const Variables hydra = with(pmi, {{"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}});
  EXPECT_THAT(facts_of(hydra).obstacle, HasSubstr("-genv MASTER_ADDR"));
  const ClusterFacts facts = facts_of(with(hydra, {{"SLURM_JOB_NODELIST", "n[1-2]"}}));
  EXPECT_EQ(facts.main_address, "n1");
  EXPECT_EQ(facts.node_rank, 1);
}

}  // namespace
}  // namespace lockstep
