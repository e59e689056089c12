// What a file leaves open is neither passed nor blamed, and what is named settles it.

#include <fmt/format.h>

#include "lockstep/job_files/internal/samples.h"

namespace lockstep::test {
namespace {

TEST(Undecided, TheOptionThatIsNamedSettlesIt) {
  struct Case {
    std::string text;
    std::string named;
    JobFileOptions options;
  };
  const JobFileOptions two = {.variables = {{"N", "2"}}};
  const std::string bare = "#!/bin/bash\n#SBATCH -t 5\n";
  for (const auto& [text, named, options] : std::vector<Case>{
           {script("torchrun --nproc-per-node $N t.py"), "--set N=VALUE", two},
           {script("N=$(./count)\ntorchrun --nproc-per-node $((N * 1)) t.py"), "--set N=VALUE",
            two},
           {script("torchrun --nproc-per-node $((N * 1)) t.py"), "--set N=VALUE", two},
           {script("[ -n \"$N\" ] || exit 1\ntorchrun --nproc-per-node 2 t.py"), "--set N=VALUE",
            two},
           {script("[ -d /a ] && N=1 || N=2\ntorchrun --nproc-per-node $N t.py"),
            "condition on line 3", two},
           {script("torchrun $ARGS t.py"),
            "--set ARGS=VALUE",
            {.variables = {{"ARGS", "--nproc-per-node 2"}}}},
           {script("if [ \"$1\" = a ]; then torchrun --nproc-per-node 2 t.py; fi"),
            "after --",
            {.arguments = {"a"}}},
           {script("N=1; [ $SLURM_JOB_PARTITION = big ] && N=2\ntorchrun --nproc-per-node $N t.py"),
            "condition on line 3",
            {.sbatch_options = "-p big"}},
           {script("N=1; [ $SLURM_CLUSTER_NAME = big ] && N=2\ntorchrun --nproc-per-node $N t.py"),
            "condition on line 3",
            {.variables = {{"SLURM_CLUSTER_NAME", "big"}}}},
           {script("$START t.py"), "--set START=VALUE", {.variables = {{"START", "deepspeed"}}}},
           {script("torchrun --nproc-per-node $2 t.py"), "after --", {.arguments = {"a", "2"}}},
           {script("torchrun --nproc-per-node 2 --master-port 1 --master-addr big7 t.py"),
            "--nodelist=big7",
            {.sbatch_options = "-w big7"}},
           {bare + "torchrun --nproc-per-node $(nvidia-smi -L | wc -l) t.py",
            "--gpus-per-node",
            {.gpus_per_node = 2}},
           {bare + "torchrun --nproc-per-node auto t.py", "--gpus-per-node", {.gpus_per_node = 2}},
           {bare + "g=(${CUDA_VISIBLE_DEVICES//,/ })\ntorchrun --nproc-per-node ${#g[@]} t.py",
            "--gpus-per-node",
            {.gpus_per_node = 2}},
           {bare + "accelerate launch t.py", "--gpus-per-node", {.gpus_per_node = 2}},
           {bare + "#SBATCH --gpus-per-task=1\nsrun ./t", "--sbatch", {.sbatch_options = "-n2"}},
       }) {
    EXPECT_THAT(outcome(text), IsUnknown(named)) << text;
    EXPECT_EQ(outcome(text, options), "2") << text;
  }
}

TEST(Undecided, EachOutcomeOfAConditionIsRead) {
  const auto branches = [](const std::string& one, const std::string& other) {
    return outcome(script(fmt::format("if [ -d /a ]; then\n{}\nelse\n{}\nfi", one, other)));
  };
  const std::string sound = "torchrun --nproc-per-node 2 t.py";
  const std::string wrong = "torchrun --nprocs 2 t.py";
  EXPECT_EQ(branches(sound + " --resume", sound), "2");
  EXPECT_EQ(branches("exit 1", sound), "2");
  EXPECT_THAT(branches("torchrun t.py", sound), IsUnknown("launch differently"));
  EXPECT_THAT(branches(wrong, sound), IsUnknown("no option --nprocs"));
  EXPECT_THAT(branches("exit 1", wrong), IsBroken("no option --nprocs"));
  EXPECT_THAT(outcome(script("if [ -d /a ]; then\ntorchrun t.py; exit\nfi\n" + sound)),
              IsUnknown("line 3"));
}

TEST(Undecided, AFailureBehindSomethingUnknownIsNotCertain) {
  const std::string lonely = "torchrun --nnodes 2 --master-addr node0 t.py";
  EXPECT_THAT(outcome(script(lonely)), IsBroken("waits for --nnodes=2"));
  EXPECT_THAT(outcome(script("everywhere " + lonely)), IsUnknown("everywhere stands before"));
  EXPECT_THAT(outcome(script("for h in $(./hosts); do " + lonely + " & done")),
              IsUnknown("How often the loop"));
  EXPECT_THAT(outcome("#!/bin/bash\n#SBATCH -t 5\nsrun " + lonely), IsUnknown("--sbatch"));
}

TEST(Undecided, AVariableThatOnlyPreparesATaskLeavesNothingOpen) {
  EXPECT_EQ(outcome(script("srun bash -c '$ACTIVATE && python t.py'")), "1+1");
  EXPECT_THAT(outcome(script("srun bash -c 'python t.py && $START'")), IsUnknown("$START"));
  EXPECT_THAT(outcome(script("srun $START\nsrun python t.py")), IsUnknown("$START"));
}

TEST(Undecided, AManifestWithTooManyEntriesIsNotParsed) {
  const auto manifest = [](const std::string& filler) {
    std::string text = "apiVersion: v1\nkind: List\nitems: [\n";
    for (int i = 0; i < 75'000; ++i) text += filler;
    return outcome(text + "]\n");
  };
  EXPECT_THAT(manifest("1,"), IsUnknown("limit of 75000"));
  EXPECT_THAT(manifest("# a, b\n"), IsUnknown("No document"));
}

TEST(Undecided, WhatIsNotSimulatedIsNotBlamed) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {script("horovodrun -np 4 python t.py"), "not simulated"},
           {script("srun ray start &\npython train.py"), "ray is a launcher"},
           {script("srun -n1 ./a : -n1 ./b"), "Several programs"},
           {script("mpirun --novel ./t"), "--novel is not simulated"},
           {script("mpirun -np 4 ./t"), "MPICH does not"},
           {script("#SBATCH hetjob\nsrun ./t"), "Heterogeneous"},
           {script("#SBATCH -p { partition }\nsrun ./t"), "template"},
           {script("srun ./t\ndone"), "only when all else has run"},
           {"#!/bin/bash\nsrun ./t\n", "--sbatch"},
           {script("srun bash node.sh"), "What node.sh starts"},
           {"#!/bin/tcsh\n#SBATCH -N1\nsrun ./t\n", "Only scripts for bash"},
           {"#!/bin/bash\n#$ -pe smp 4\n./t\n", "only Slurm, PBS and LSF"}}) {
    EXPECT_THAT(outcome(text), IsUnknown(cause)) << text;
  }
}

TEST(FilesBeside, AreSourcedAndStartedWithTheirArguments) {
  const std::map<std::string, std::string> files = {
      {"env.sh", "N=2\nreturn\nN=1\n"},
      {"bin/go", "#!/bin/sh\ntorchrun --nproc-per-node $1 t.py\n"},
      {"bad.sh", "\ntorchrun --nprocs 2 t.py\n"}};
  EXPECT_EQ(outcome_among(files, script(". $(dirname $0)/env.sh\n./bin/go $N")), "2");
  EXPECT_EQ(outcome_among(files, script("source $SLURM_SUBMIT_DIR/env.sh\nsh /far/away/bin/go $N")),
            "2");
  EXPECT_THAT(outcome_among(files, script("bash bad.sh")),
              IsBroken("bad.sh:2: torchrun has no option"));
  EXPECT_THAT(outcome_among(files, script("bash other/job.sh")), IsUnknown("not beside"));
  EXPECT_THAT(outcome_among(files, script("bash job.sh")), IsUnknown("recurses too deeply"));
}

TEST(FilesBeside, AreNotTrustedOnceTheJobMayHaveChangedThem) {
  const std::map<std::string, std::string> files = {
      {"a.yaml", "distributed_type: MULTI_GPU\nnum_processes: 8\n"}};
  const auto after = [&](const std::string& command) {
    return outcome_among(files, script(command + "\naccelerate launch --config_file a.yaml t.py"));
  };
  EXPECT_EQ(after("cp a.yaml logs/a.yaml"), "8");
  EXPECT_EQ(after("sed -i 's/: 8/: 2/' a.yaml"), "2");
  for (const char* command : {"cp /site/two.yaml ./a.yaml", "python configure.py a.yaml",
                              "./configure --out=a.yaml", "yq -i .num_processes=2 a.yaml"}) {
    EXPECT_THAT(after(command), IsUnknown("what line 3 makes of a.yaml")) << command;
  }
  EXPECT_THAT(after("sed -Ei '/num/c num_processes: 2' a.yaml"), IsUnknown("sed"));
}

TEST(Functions, ReachAnotherShellOnlyIfExported) {
  const std::string define = "go() { torchrun --nproc-per-node $1 t.py; }\n";
  const std::string call = "srun -N1 -n1 bash -c 'go 2'";
  EXPECT_EQ(outcome(script(define + "export -f go\n" + call)), "2");
  EXPECT_EQ(outcome(script(define + "declare -fx go\n" + call)), "2");
  EXPECT_EQ(outcome(script("set -a\n" + define + call)), "2");
  EXPECT_EQ(outcome(script(define + call)), "1");
}

}  // namespace
}  // namespace lockstep::test
