#include "lockstep/tools/check_command.h"

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <sstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/internal/text.h"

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
  EXPECT_EQ(status, report["outcome"] == "completed" ? 0 : report["outcome"] == "unknown" ? 3 : 1);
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
      message_of({.file = sample("one_task_four_gpus.sbatch"), .devices = "4"}),
      AllOf(HasSubstr(".sbatch:2: "), HasSubstr("needs 4"), HasSubstr("--ntasks-per-node=4")));
  EXPECT_THAT(
      message_of({.file = sample("one_task_per_node.sbatch"), .devices = "8"}),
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
  const json report = check({.file = sample("wrong_letter_case.sbatch"), .devices = "2"});
  EXPECT_EQ(report["passed"], false);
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

/// Fills in what a row of expected.tsv gives as options, which are written as for a shell.
void add_options(const std::string& options, CheckArguments& arguments) {
  std::istringstream words(options);
  for (std::string flag, value; words >> flag >> std::quoted(value);) {
    if (flag == "--sbatch") arguments.sbatch = value;
    if (flag == "--gpus-per-node") arguments.gpus_per_node = std::stoi(value);
    if (flag == "--set") arguments.variables.push_back(value);
    if (flag == "--") arguments.arguments.push_back(value);
  }
}

TEST(Check, EachKindOfJobFileGetsItsVerdictAndSize) {
  std::ifstream table(sample("verdicts/expected.tsv"));
  std::string row;
  std::getline(table, row);
  int rows = 0;
  for (; std::getline(table, row); ++rows) {
    SCOPED_TRACE(row);
    const auto cells = internal::split(row, '\t');
    CheckArguments arguments{sample("verdicts/" + std::string(cells.at(0)))};
    add_options(std::string(cells.at(3)), arguments);
    const json report = check(arguments);
    const auto allowed = internal::split(cells.at(1), '|');
    std::string verdict = report["verdict"];
    if (verdict == "works") {
      const bool warns = !report["findings"].empty() && std::ranges::count(allowed, "warn") > 0;
      verdict = warns ? "warn" : "ok";
      EXPECT_EQ(report["world_size"].dump(), cells.at(2));
    }
    EXPECT_THAT(allowed, ::testing::Contains(verdict)) << report["message"];
  }
  EXPECT_EQ(rows, 42);
}

TEST(Check, AnOrdinaryLaunchDrawsNoWarning) {
  for (const char* name : {"usage_comment.sh", "tune_run.sh", "second_script.sh",
                           "deepspeed_hostfile.sh", "mpich_ppn.sh", "trainjob.yaml"}) {
    EXPECT_EQ(check({sample("verdicts/") + name})["findings"].dump(), "[]") << name;
  }
}

TEST(Check, OneProcessForSeveralGpusIsUpToTheProgram) {
  const std::string file = sample("one_task_per_node.sbatch");
  const json open = check({file});
  EXPECT_EQ(open["verdict"], "unknown");
  EXPECT_THAT(open["message"].get<std::string>(),
              AllOf(HasSubstr("--spawns"), HasSubstr("--devices 8")));
  EXPECT_EQ(check({.file = file, .spawns = true})["world_size"], 16);
  EXPECT_EQ(check({.file = file, .devices = "8"})["verdict"], "broken");
}

TEST(Check, MoreRanksThanGpusIsBrokenWhereTheyFormOneJob) {
  const std::string request = "#SBATCH -N1 -n4 --gres=gpu:2\n";
  EXPECT_EQ(check({script(request + "torchrun --nproc-per-node 4 t.py")})["verdict"], "broken");
  EXPECT_EQ(check({script(request + "export WORLD_SIZE=4\nsrun python t.py")})["verdict"],
            "broken");
  EXPECT_EQ(check({script(request + "srun python t.py")})["verdict"], "unknown");
}

TEST(Check, ABinaryThatMayBeNoTrainerIsNotBlamed) {
  for (const char* job : {"#SBATCH -n1 --gres=gpu:2\n./solve",
                          "#SBATCH -N2 --ntasks-per-node=1 --gres=gpu:2\nsrun ./launch",
                          "#SBATCH -N1 -n4 --gres=gpu:2\nmpirun build/solve"}) {
    EXPECT_EQ(check({script(job)})["verdict"], "unknown") << job;
    EXPECT_EQ(check({.file = script(job), .devices = "2"})["verdict"], "broken") << job;
  }
  EXPECT_EQ(check({script("#SBATCH -N1 -n2 --gres=gpu:2\nsrun ./solve")})["world_size"], 2);
}

TEST(Check, TheFirstNodeMayCallItselfLocalhost) {
  const std::string job =
      "#SBATCH -N2 --gres=gpu:2\nexport h=$(hostname)\n"
      "srun bash -c '[ $SLURM_NODEID = $OWN ] && h=localhost\n"
      "torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID --master-addr $h t.py'";
  EXPECT_EQ(check({.file = script(job), .variables = {"OWN=0"}})["verdict"], "works");
  EXPECT_EQ(check({.file = script(job), .variables = {"OWN=1"}})["verdict"], "broken");
}

TEST(Check, RanksThatAreToldToDoWithoutNcclMayShareAGpu) {
  const std::string launch = "#SBATCH --gres=gpu:1\ntorchrun --nproc-per-node 2 t.py ";
  for (const char* arguments : {"--backend gloo", "--backend=GLOO", "device=cpu", "--no-cuda"})
    EXPECT_EQ(check({script(launch + arguments)})["verdict"], "unknown") << arguments;
  EXPECT_EQ(check({script(launch + "--backend nccl --cpu-offload")})["verdict"], "broken");
}

TEST(Check, WarnsOfAnAddressThatTheLauncherHoldsBack) {
  const auto findings = [](const std::string& launcher) {
    return check(
               {script("#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2\n"
                       "export MASTER_ADDR=$(hostname)\n" +
                       launcher + " python t.py")})["findings"]
        .dump();
  };
  EXPECT_THAT(findings("srun --export=NONE"), HasSubstr("srun does not pass it on"));
  EXPECT_EQ(findings("srun --export=MASTER_ADDR"), "[]");
  EXPECT_EQ(findings("srun"), "[]");
}

TEST(Check, AVariableNeedsANameAndAValue) {
  std::ostringstream out;
  EXPECT_THROW(check_command({.file = sample("tasks_per_node.sbatch"), .variables = {"A"}}, out),
               MisconfigurationError);
}

TEST(Check, APassStartsWithTheLayout) {
  std::ostringstream out;
  check_command({sample("verdicts/tune_run.sh")}, out);
  EXPECT_THAT(
      out.str(),
      ContainsRegex(
          "^PASS [^\n]*: 2 nodes, 2 tasks, 8 GPUs, 8 ranks, started by srun and tune run\n"));
}

TEST(Check, PrintsWhereEachRankLands) {
  std::ostringstream out;
  EXPECT_EQ(check_command({sample("tasks_per_node.sbatch")}, out), 0);
  EXPECT_THAT(out.str(), ContainsRegex("7 +node1 [^\n]*cuda:3"));
  EXPECT_THROW(check_command({"missing.sbatch"}, out), IoError);
}

}  // namespace
}  // namespace lockstep::tools
