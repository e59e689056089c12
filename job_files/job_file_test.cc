#include "lockstep/job_files/job_file.h"

#include <fstream>
#include <random>
#include <sstream>

#include <gmock/gmock.h>

#include "lockstep/framework/errors.h"
#include "lockstep/job_files/internal/replaced.h"
#include "lockstep/job_files/internal/samples.h"

namespace lockstep::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using ::testing::ThrowsMessage;

constexpr const char* kFolder = "job_files/testdata/";

std::string text_of(const std::string& name) {
  return (std::ostringstream() << std::ifstream(kFolder + name).rdbuf()).str();
}

JobFile read(const std::string& name) {
  return parse_job_file(text_of(name), name, {.job_id = 120089});
}

std::string refusal(const std::string& text, const std::string& name) {
  try {
    parse_job_file(text, name);
  } catch (const MisconfigurationError& error) {
    return error.what();
  }
  return "(accepted)";
}

TEST(JobFile, EachShapeGivesItsTopology) {
  struct Shape {
    std::string file;
    size_t nodes;
    int gpus_per_node;
    size_t processes;
    Variables last_process;
  };
  for (const auto& [file, nodes, gpus_per_node, processes, last_process] : std::vector<Shape>{
           {"tasks_per_node.sbatch",
            2,
            4,
            8,
            {{"SLURM_PROCID", "7"}, {"CUDA_VISIBLE_DEVICES", "0,1,2,3"}}},
           {"one_task_four_gpus.sbatch", 1, 4, 1, {{"SLURM_NTASKS", "1"}}},
           {"binding_off.sbatch", 4, 4, 16, {{"SLURM_LOCALID", "3"}}},
           {"one_task_per_node.sbatch", 2, 8, 2, {{"SLURM_NODEID", "1"}}},
           {"torchrun_from_variables.sbatch", 2, 8, 16, {{"RANK", "15"}, {"SLURM_NTASKS", "2"}}},
           {"head_address_step.sbatch",
            4,
            1,
            4,
            {{"SLURM_STEP_ID", "1"}, {"MASTER_ADDR", "node0"}}},
           {"gpus_per_task.sbatch", 4, 8, 32, {{"WORLD_SIZE", "32"}, {"SLURM_NTASKS", "4"}}},
           {"accelerate.sbatch", 4, 4, 16, {{"GROUP_RANK", "3"}, {"LOCAL_RANK", "3"}}},
           {"exported_variables.sbatch",
            2,
            2,
            4,
            {{"WORLD_SIZE", "4"}, {"MASTER_ADDR", "node0"}, {"MASTER_PORT", "10089"}}},
           {"legacy_launcher.sbatch", 1, 2, 2, {{"MASTER_PORT", "59510"}}},
           {"entry_point.yaml",
            2,
            1,
            2,
            {{"RANK", "1"}, {"MASTER_ADDR", "demo-master-0"}, {"MASTER_PORT", "23456"}}},
           {"bare_torchrun.yaml", 2, 1, 2, {{"GROUP_RANK", "1"}, {"WORLD_SIZE", "2"}}},
           {"substituted_options.yaml", 2, 8, 16, {{"RANK", "15"}, {"WORLD_SIZE", "16"}}},
           {"elastic_workers.yaml",
            3,
            4,
            12,
            {{"MASTER_ADDR", "demo-worker-0"}, {"TORCHELASTIC_MAX_RESTARTS", "100"}}}}) {
    SCOPED_TRACE(file);
    const JobFile job = read(file);
    EXPECT_THAT(job.cluster.nodes,
                AllOf(SizeIs(nodes), ::testing::Each(Field(&Node::gpus, gpus_per_node))));
    ASSERT_THAT(job.launch.processes, SizeIs(processes));
    EXPECT_THAT(job.launch.processes.back().env, ::testing::IsSupersetOf(last_process));
    EXPECT_THAT(job.launch.warnings, IsEmpty());
  }
}

TEST(Script, ABlankAfterABackslashEndsTheCommandAndIsNamed) {
  const auto read_with = [](const std::string& line_end) {
    return parse_job_file(script("srun ./train --lr 1" + line_end + "  --devices 2"), "j");
  };
  for (const std::string broken : {" \\ \n", "\\ \n", " \\\t\n", " \\   \n"}) {
    EXPECT_EQ(read_with(broken).devices, std::nullopt);
    EXPECT_THAT(read_with(broken).launch.warnings,
                ElementsAre(IsWarning("broken_continuation", "j:3: A blank follows")));
  }
  EXPECT_EQ(read_with(" \\\n").devices, "2");
  for (const std::string harmless : {" \\\n", " \\\\ \n", " \\ \n\n", "\n# \\ \n"}) {
    EXPECT_THAT(read_with(harmless).launch.warnings, IsEmpty()) << harmless;
  }
}

TEST(Script, AMarkerThatIsACommandEndsTheDirectives) {
  const JobFile job = read("marker_as_command.sbatch");
  EXPECT_THAT(job.launch.processes, SizeIs(4));
  EXPECT_THAT(job.launch.warnings,
              ElementsAre(IsWarning("ignored_directive", ":5: sbatch ignores \"!#SBATCH"),
                          IsWarning("ignored_directive", "first command, on line 5")));
}

TEST(Script, AWrongLetterCaseIsNamedInAMarkerAndInAVariable) {
  const JobFile job = read("wrong_letter_case.sbatch");
  EXPECT_THAT(job.launch.processes, SizeIs(1));
  EXPECT_THAT(job.launch.warnings,
              ElementsAre(IsWarning("ignored_directive", ":2: sbatch ignores \"#SBATCh"),
                          IsWarning("unknown_value", "nothing here sets $HEAD_NODE")));
}

TEST(Script, ADirectiveTurnedOffOnPurposeDrawsNoWarning) {
  EXPECT_THAT(parse_job_file(script("##SBATCH --ntasks=9\n# sbatch runs this\nsrun ./train"), "j")
                  .launch.warnings,
              IsEmpty());
}

TEST(Script, TheTrainingIsFoundAmongOtherCommandsAndInsideWrappers) {
  const JobFile job = parse_job_file(
      script(
          "python prepare.py\nsrun nvidia-smi\n"
          "time srun -n2 apptainer exec --nv -B /data image.sif env A=1 python fit.py --devices 2\n"
          "python report.py"),
      "j");
  EXPECT_EQ(job.program, "fit.py");
  EXPECT_EQ(job.line, 5);
  EXPECT_EQ(job.devices, "2");
}

TEST(Script, AgentsStartedInALoopMeet) {
  const JobFile job = parse_job_file(script(R"(hosts=($(scontrol show hostnames))
for i in "${!hosts[@]}"; do
  srun -N1 -n1 -w ${hosts[$i]} torchrun --nnodes ${#hosts[@]} --node-rank $i \
    --master-addr ${hosts[0]} --nproc-per-node gpu train.py &
done
wait)"),
                                     "j");
  EXPECT_THAT(job.launch.processes, SizeIs(4));
}

TEST(Script, AnInterfaceSuffixStillNamesTheFirstNode) {
  const auto aliases = [](const std::string& suffix) {
    const std::string body = "export MASTER_ADDR=$(hostname)" + suffix + "\nsrun ./train";
    return parse_job_file(script(body), "j").launch.host_aliases;
  };
  EXPECT_THAT(aliases("-ib0"), ElementsAre(std::pair("node0-ib0", 0)));
  EXPECT_THAT(aliases("1"), IsEmpty());
}

TEST(Script, AnAddressThatCannotBeKnownIsAWarning) {
  const std::string address = "export MASTER_ADDR=$(cat head)\n";
  EXPECT_THAT(parse_job_file(script(address + "srun ./train"), "j").launch.warnings,
              ElementsAre(IsWarning("unknown_value", "j:3: MASTER_ADDR is taken to be \"node0\"")));
  const std::string torchrun =
      "srun torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR t.py";
  EXPECT_THAT(
      parse_job_file(script(address + torchrun), "j").launch.warnings,
      ElementsAre(IsWarning("unknown_value",
                            "j:4: --rdzv-endpoint is taken to be right, because $(cat head)")));
}

TEST(Script, NothingInItIsRun) {
  const std::filesystem::path trace = std::filesystem::path(::testing::TempDir()) / "was_run";
  parse_job_file(
      script(replaced("touch @; echo $(touch @) `touch @` > @\nsrun ./train", "@", trace)), "j");
  EXPECT_FALSE(std::filesystem::exists(trace));
}

TEST(Script, AMistakeIsNamedWithItsLine) {
  for (const auto& [body, cause] : std::vector<std::pair<std::string, std::string>>{
           {"N=$(cat count)\nsrun torchrun --nnodes 2 --nproc-per-node $N t.py",
            "j:4: --nproc-per-node=$(cat count) decides the launch"},
           {"source site.sh\nsrun -n $TASKS ./train", "nothing here sets $TASKS"},
           {"torchrun --nnodes 2 --master-addr node0 t.py",
            "j:3: torchrun waits for --nnodes=2, but runs only 1 time"},
           {"srun torchrun --nnodes 2 --master-addr node0 \\\n --node-rank $SLURM_NODEID t.py",
            "j:4: torchrun's static rendezvous cannot complete"},
           {"srun bash -c 'torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint $(hostname) "
            "t.py'",
            "never meet"},
           {"srun --label \\ \n python t.py", "j:3: srun is given no program"},
           {"#SBATCH \xE2\x80\x93ntasks=2\nsrun ./train", "j:3: sbatch refuses the word"},
           {"module load cuda", "starts no program"}}) {
    EXPECT_THAT(refusal(script(body), "j"), HasSubstr(cause));
  }
}

TEST(Script, WhatSbatchRefusesToReadIsNamed) {
  const std::string clean = text_of("tasks_per_node.sbatch");
  EXPECT_THAT(refusal(replaced(clean, "\n", "\r\n"), "j"),
              HasSubstr("sbatch refuses DOS line breaks"));
  EXPECT_THAT(refusal("\xEF\xBB\xBF" + clean, "j"),
              HasSubstr("sbatch refuses a script that starts with a byte-order mark"));
  EXPECT_THAT(refusal(replaced(clean, "\n", "\r"), "j"), HasSubstr("bare carriage return"));
  for (const std::string word : {"#SBATCH", "srun"}) {
    EXPECT_THAT(refusal(replaced(clean, word + " ", word + "\xC2\xA0"), "j"),
                HasSubstr("no-break space"));
  }
  EXPECT_THAT(refusal("\n" + clean, "j"), HasSubstr("does not start with #!"));
  EXPECT_THAT(refusal(std::string("\xFF\xFE#\0!\0", 6), "j"), HasSubstr("UTF-16"));
}

TEST(Manifest, ReadsTheSameHoweverItWasSaved) {
  for (const char* name : {"substituted_options.yaml", "elastic_workers.yaml"}) {
    const std::string clean = text_of(name);
    for (const std::string& saved :
         {replaced(clean, "\n", "\r\n"), "\xEF\xBB\xBF" + clean, "---\n" + clean + "---\n",
          "apiVersion: v1\nkind: ConfigMap\n---\n# The job\n" + clean +
              "...\n---\nkind: Service\n"}) {
      const auto processes = parse_job_file(saved, "job").launch.processes;
      EXPECT_EQ(processes.back().env, read(name).launch.processes.back().env) << saved;
    }
  }
}

TEST(Manifest, TakesJsonsEscapesForEmoji) {
  const JobFile job = parse_job_file(
      R"({"kind": "PyTorchJob", "spec": {"pytorchReplicaSpecs": {"Master": {"template": {"spec": {
          "containers": [{"name": "pytorch", "image": "i", "env": [{"name": "A", "value": "\ud83d\ude80"}]}]}}}}}})",
      "j.json");
  EXPECT_EQ(job.launch.processes.at(0).env.at("A"), "\xF0\x9F\x9A\x80");
}

TEST(Manifest, AMistakeIsNamedWithItsLine) {
  const std::string clean = text_of("substituted_options.yaml");
  const std::string elastic = text_of("elastic_workers.yaml");
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {replaced(clean, "\nspec:", "\nspec:\n  nprocPerNode: \"8\""),
            "j.yaml:18: torchrun waits for --nnodes=16"},
           {replaced(elastic, "replicas: 3", "replicas: $NODES"),
            "j.yaml:13: replicas must be a whole number"},
           {replaced(clean, "name: pytorch", "name: main"), "no container named \"pytorch\""},
           {replaced(elastic, "replicas: 3", "replica: 3"), "j.yaml:13: Kubernetes does not know"},
           {replaced(clean, "limits:", "limit:"), "the key \"limit\" in resources"},
           {replaced(clean, "Worker:", "Workers:"), "replica type \"Workers\""},
           {replaced(clean, "replicas: 1", "replicas: 2"),
            "j.yaml:8: The operator refuses 2 Master replicas"},
           {replaced(clean, "PyTorchJob", "MPIJob"), "No document has"},
           {replaced(clean, "name: demo", "name: 7b"), "with a letter first"},
           {replaced(elastic, "Worker:\n      replicas: 3", "Master:\n      replicas: 1"),
            "elasticPolicy without Worker"},
           {replaced(clean, "  name: demo", "\tname: demo"), "indented with a tab"},
           {clean + "more: " + std::string(1000, '['), "Lists and maps nest more than 500 deep"},
           {replaced(clean, "name: demo", "name: My_Job"), "j.yaml:4: Kubernetes refuses the name"},
           {clean + "---\n" + clean, "A second PyTorchJob"},
           {replaced(elastic, "torchrun --nnodes=3 --nproc_per_node=4", "python"),
            "each of the 3 Workers would train alone"}}) {
    EXPECT_THAT(refusal(text, "j.yaml"), HasSubstr(cause));
  }
}

TEST(JobFile, AFileThatCannotBeReadIsAnIoError) {
  EXPECT_THAT([] { read_job_file("missing.sbatch"); },
              ThrowsMessage<IoError>(HasSubstr("missing.sbatch")));
  EXPECT_THAT([] { read_job_file(kFolder); }, ThrowsMessage<IoError>(HasSubstr("directory")));
  EXPECT_THAT([] { read_job_file("/dev/zero"); }, ThrowsMessage<IoError>(HasSubstr("1 MiB")));
}

TEST(JobFile, AnyDamagedFileIsReadOrRefusedByName) {
  std::mt19937 random(1);
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(kFolder)) {
    if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(kFolder));
  }
  std::ranges::sort(names);
  for (const std::string& name : names) {
    const std::string clean = text_of(name);
    for (int round = 0; round < 40; ++round) {
      std::string text = clean;
      const size_t at = random() % text.size();
      const size_t cut = random() % 4;
      const size_t from = random() % clean.size();
      text.replace(at, cut, clean.substr(from, random() % 2));
      EXPECT_THAT(refusal(text, name), ::testing::AnyOf("(accepted)", ::testing::StartsWith(name)))
          << text;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
