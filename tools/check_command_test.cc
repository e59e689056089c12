#include "lockstep/tools/check_command.h"

#include <fstream>
#include <sstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/errors.h"

namespace lockstep::tools {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

std::string sample(const std::string& name) { return "job_files/testdata/" + name; }

std::string script(const std::string& body) {
  const std::string path = ::testing::TempDir() + "/job.sh";
  std::ofstream(path) << "#!/bin/bash\n" << body << "\n";
  return path;
}

json check(CheckArguments arguments) {
  arguments.json = true;
  std::ostringstream out;
  const int status = check_command(arguments, out);
  json report = json::parse(out.str()).at(0);
  EXPECT_EQ(status, report["outcome"] == "completed" ? 0 : 1);
  EXPECT_EQ(report["passed"], status == 0);
  return report;
}

std::string message_of(const CheckArguments& arguments) { return check(arguments)["message"]; }

TEST(Check, ASoundJobHasOneRankOnEachGpu) {
  for (const auto& [file, nodes, gpus] : {std::tuple{"tasks_per_node.sbatch", 2, 4},
                                          {"binding_off.sbatch", 4, 4},
                                          {"marker_as_command.sbatch", 1, 4},
                                          {"torchrun_from_variables.sbatch", 2, 8},
                                          {"head_address_step.sbatch", 4, 1},
                                          {"gpus_per_task.sbatch", 4, 8},
                                          {"accelerate.sbatch", 4, 4},
                                          {"exported_variables.sbatch", 2, 2},
                                          {"legacy_launcher.sbatch", 1, 2},
                                          {"entry_point.yaml", 2, 1},
                                          {"bare_torchrun.yaml", 2, 1},
                                          {"substituted_options.yaml", 2, 8},
                                          {"elastic_workers.yaml", 3, 4}}) {
    SCOPED_TRACE(file);
    const json report = check({sample(file)});
    ASSERT_EQ(report["outcome"], "completed") << report["message"];
    ASSERT_EQ(report["world_size"], nodes * gpus);
    for (int rank = 0; rank < nodes * gpus; ++rank) {
      EXPECT_EQ(report["ranks"][rank]["node_rank"], rank / gpus);
      EXPECT_EQ(report["ranks"][rank]["physical_gpu"], rank % gpus);
    }
  }
}

TEST(Check, TooFewTasksAreNamedWithTheLineAndTheFix) {
  EXPECT_THAT(
      message_of({sample("one_task_four_gpus.sbatch")}),
      AllOf(HasSubstr(".sbatch:2: "), HasSubstr("needs 4"), HasSubstr("--ntasks-per-node=4")));
  EXPECT_THAT(
      message_of({sample("one_task_per_node.sbatch")}),
      AllOf(HasSubstr(".sbatch:3: "), HasSubstr("needs 16"), HasSubstr("--ntasks-per-node=8")));
  EXPECT_THAT(message_of({script("#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2\n\n./train")}),
              AllOf(HasSubstr("job.sh:4: "), HasSubstr("Put srun before")));
}

TEST(Check, TheLineIsThatOfTheSettingInForce) {
  const std::string request = "#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2\n";
  EXPECT_THAT(message_of({script(request + "srun \\\n --ntasks-per-node=1 \\\n ./train")}),
              HasSubstr("job.sh:4: 2 tasks"));
  EXPECT_THAT(message_of({script(request + "export MASTER_ADDR=$SLURM_NODELIST\n\nsrun ./train")}),
              HasSubstr("job.sh:3: MASTER_ADDR=\"node[0-1]\""));
}

TEST(Check, WarningsComeWithARefusalToo) {
  const json report = check({sample("wrong_letter_case.sbatch")});
  EXPECT_EQ(report["outcome"], "misconfigured");
  EXPECT_THAT(report["findings"].dump(),
              AllOf(HasSubstr("ignored_directive"), HasSubstr("$HEAD_NODE")));
  const json refused = check({script("# SBATCH -N2\nsrun torchrun --nnodes=2 train.py")});
  EXPECT_THAT(refused["message"].get<std::string>(), HasSubstr("waits for --nnodes=2"));
  EXPECT_THAT(refused["findings"].dump(), HasSubstr("ignored_directive"));
}

TEST(Check, DevicesAndNodesAreTheProgramsOwn) {
  const json one = check({.file = sample("one_task_per_node.sbatch"), .devices = "1"});
  EXPECT_EQ(one["world_size"], 2);
  EXPECT_THAT(one["findings"].dump(), HasSubstr("14 GPUs idle"));
  EXPECT_THAT(message_of({.file = sample("tasks_per_node.sbatch"), .num_nodes = 3}),
              AllOf(HasSubstr(".sbatch:3: "), HasSubstr("--nodes=3")));
}

TEST(Check, AProgramOutsideAnyTaskStartsItsOwnRanks) {
  EXPECT_EQ(check({script("#SBATCH --gres=gpu:4\npython train.py")})["world_size"], 4);
}

TEST(Check, SaysWhereTheProgramsArgumentsDisagreeWithItsAssumptions) {
  EXPECT_THAT(
      check({script("#SBATCH --gres=gpu:4\n./train --devices 8 --num_nodes=2")})["findings"].dump(),
      AllOf(HasSubstr("add --devices '8'"), HasSubstr("add --num-nodes 2")));
}

TEST(Check, PrintsWhereEachRankLands) {
  std::ostringstream out;
  EXPECT_EQ(check_command({sample("tasks_per_node.sbatch")}, out), 0);
  EXPECT_THAT(out.str(), ContainsRegex("7 +node1 [^\n]*cuda:3"));
  EXPECT_THROW(check_command({"missing.sbatch"}, out), IoError);
}

}  // namespace
}  // namespace lockstep::tools
