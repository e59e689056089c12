// Each scheduler and launcher, as its own manual or source has it.

#include <array>
#include <random>

#include <fmt/format.h>

#include "lockstep/job_files/internal/replaced.h"
#include "lockstep/job_files/internal/samples.h"

namespace lockstep::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::IsSupersetOf;

std::vector<Warning> warnings_of(const std::string& text) {
  return parse_job_file(text, "j").launch.warnings;
}

Variables last_process(const std::string& text) {
  return parse_job_file(text, "j").launch.processes.back().env;
}

TEST(Launchers, AnySizeComesOutTheSameUnderEach) {
  std::mt19937 random(1);
  for (int round = 0; round < 10; ++round) {
    const auto nodes = 1 + random() % 12;
    const auto gpus = 2 + random() % 7;
    const auto fill = [&](const std::string& text) {
      return replaced(
          replaced(replaced(text, "@N", std::to_string(nodes)), "@G", std::to_string(gpus)), "@W",
          std::to_string(nodes * gpus));
    };
    const std::string slurm = "#!/bin/bash\n#SBATCH -N@N --gres=gpu:@G\nh=$(hostname)\n";
    const std::string pbs = "#PBS -l select=@N:ngpus=@G:mpiprocs=@G\n";
    const std::string lsf = "#BSUB -n @W -R span[ptile=@G]\n#BSUB -gpu \"num=@G:mode=shared\"\n";
    const std::string meet =
        " --nnodes @N --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint $h t.py";
    std::string expected = "@G";
    for (size_t node = 1; node < nodes; ++node) expected += "+@G";
    for (const std::string& text : {
             slurm + "srun tune run" + meet,
             slurm + "srun box --nv image python3 -u -m torch.distributed.run" + meet,
             slurm + "for n in $(scontrol show hostnames); do ssh -q $n \"torchrun" + meet +
                 "\" & done; wait",
             slurm + "srun bash <<E\naccelerate launch --num-machines @N --num_processes @W "
                     "--machine_rank \\$SLURM_NODEID --main_process_ip $h t.py\nE",
             slurm +
                 "scontrol show hostnames | sed 's/$/ slots=@G/' > hosts\ndeepspeed -H hosts t.py",
             slurm + "scontrol show hostnames | awk '{print $1 \" slots=@G\"}' > hosts\nsrun bash "
                     "-c 'deepspeed -H hosts --no_ssh --node_rank $SLURM_NODEID t.py'",
             slurm + "mpiexec -ppn @G -genv A=1 -genv B 2 ./t",
             slurm + "for n in $(scontrol show hostnames); do echo $n slots=@G; done > "
                     "hosts\nmpirun --hostfile hosts ./t",
             pbs + "mpirun -np $(wc -l < $PBS_NODEFILE) ./t",
             pbs + "n=$(sort -u $PBS_NODEFILE | wc -l)\nmpiexec -n $((n * @G)) --ppn @G --cpu-bind "
                   "depth ./t",
             std::string("#PBS -l nodes=@N:ppn=@G:gpus=@G\nmpirun ./t"),
             lsf + "mpirun ./t",
             lsf + "h=$(hostname)\nblaunch -z \"$(uniq $LSB_DJOB_HOSTFILE)\" torchrun" + meet,
             lsf + "jsrun -n @W -g1 ./t",
             std::string("sbatch -N @N <<E\n#!/bin/sh\n#SBATCH --ntasks-per-node=@G\nsrun -N "
                         "\\$SLURM_NNODES ./t\nE"),
             std::string("cat > j.pbs <<'E'\n") + pbs + "mpirun ./t\nE\nqsub j.pbs",
             std::string("sbatch -N@N --ntasks-per-node @G --wrap 'srun ./t'"),
             std::string("srun -p big -N@N --gres=gpu:@G --ntasks-per-node=@G ./t"),
         }) {
      EXPECT_EQ(outcome(fill(text)), fill(expected)) << fill(text);
    }
  }
}

TEST(Slurm, AnOptionItLacksIsAPluginsUnlessItIsASlip) {
  EXPECT_THAT(
      warnings_of(script("#SBATCH --image x --mps\nsrun --auto-resume=1 ./t")),
      ElementsAre(IsWarning("site_option", "--image"), IsWarning("site_option", "--mps"),
                  IsWarning("site_option", "j:4: srun itself has no option --auto-resume")));
  for (const char* slip : {"ntask-per-node", "ntasks_per_node", "ntasks-per-ndoe"}) {
    EXPECT_THAT(outcome(script(fmt::format("#SBATCH --{}=2\nsrun ./t", slip))),
                IsBroken("Write --ntasks-per-node."));
  }
  EXPECT_THAT(outcome(script("#SBATCH --gres=gpus:2\nsrun ./t")), IsBroken("no generic resource"));
}

TEST(Slurm, OptionsThatExcludeEachOtherAreRefused) {
  EXPECT_THAT(outcome(script("srun --mem-per-gpu=1G --mem=1G ./t")),
              IsBroken("srun refuses --mem beside --mem-per-gpu"));
  EXPECT_THAT(outcome(script("#SBATCH --exclusive -s\nsrun ./t")), IsBroken("--oversubscribe"));
  EXPECT_EQ(outcome(script("#SBATCH --mem=4G\nsrun --mem-per-cpu=1G ./t")), "1+1");
}

TEST(Slurm, AStepInheritsTheJobsCpusPerTask) {
  EXPECT_THAT(outcome(script("#SBATCH -c8\nsrun -n4 ./t")),
              IsBroken("inherits the job's --cpus-per-task=8"));
  EXPECT_EQ(outcome(script("#SBATCH -c8\nsrun -n4 -c4 ./t")), "2+2");
  EXPECT_EQ(outcome(script("#SBATCH -c96 --exclusive\nsrun -n4 ./t")), "2+2");
  EXPECT_EQ(outcome(script("#SBATCH -c8\nsrun -n4 hostname\nsrun ./t")), "1+1");
}

TEST(Slurm, TheMadeUpClusterSuitsTheRequest) {
  EXPECT_EQ(outcome(script("#SBATCH -n4\nsrun ./t")), "2+2");
  EXPECT_EQ(outcome(script("#SBATCH --exclude=node[0-1]\nsrun ./t")), "1+1");
  EXPECT_EQ(outcome(script("#SBATCH -w a,b,c\nsrun ./t")), "1+1");
  EXPECT_EQ(outcome(script("#SBATCH -N 3-9:3\nsrun ./t")), "1+1+1");
}

TEST(Slurm, WhatIsCutOutOfAHostListIsTakenToBeAHost) {
  for (const char* cut : {"${SLURM_NODELIST:0:9}", "$(echo $SLURM_NODELIST | cut -d, -f1)"}) {
    EXPECT_EQ(
        last_process(script(fmt::format("export MASTER_ADDR={}\nsrun ./t", cut))).at("MASTER_ADDR"),
        "node0");
  }
}

TEST(Torchrun, GetsTheGpuCountHoweverTheScriptAsksForIt) {
  for (const char* count :
       {R"(jq -n "[$CUDA_VISIBLE_DEVICES] | length")", "nvidia-smi -L | grep -c UUID",
        "nvidia-smi --query-gpu=count --format=csv,noheader | head -1",
        "python -c 'import torch; print(torch.cuda.device_count())'"}) {
    EXPECT_EQ(outcome(script(fmt::format("torchrun --nproc-per-node $({}) t.py", count))), "2")
        << count;
  }
}

TEST(Accelerate, TheCommandLineOverrulesTheConfiguration) {
  const std::map<std::string, std::string> files = {
      {"configs/a.yaml", "distributed_type: FSDP\nnum_processes: 2\n"}};
  const std::string launch = "accelerate launch --config_file $ROOT/configs/a.yaml ";
  EXPECT_EQ(outcome_among(files, script(launch + "--fsdp_version 2 t.py")), "2");
  EXPECT_EQ(outcome_among(files, script(launch + "--num_processes 1 t.py")), "1");
  EXPECT_THAT(outcome(script(launch + "t.py")), IsUnknown("not beside this file"));
  EXPECT_THAT(outcome_among({{"a.yaml", "lr: 0.1\n"}}, script(launch + "t.py")),
              IsUnknown("lacks num_processes"));
  EXPECT_EQ(outcome_among({{"a.yaml", "distributed_type: 'NO'\n"}}, script(launch + "t.py")), "1");
}

TEST(Accelerate, OneMachineRankForAllIsRefusedInItsOwnWords) {
  EXPECT_THAT(outcome(script("srun accelerate launch --num_machines 2 --num_processes 4 "
                             "--machine_rank $SLURM_NODEID --main_process_ip node0 t.py")),
              IsBroken("--machine_rank"));
}

TEST(DeepSpeed, TakesItsGpusFromItsOptionsOrElseFromWhatIsVisible) {
  EXPECT_THAT(last_process(script("deepspeed --include localhost:1 t.py")),
              IsSupersetOf(Variables{
                  {"CUDA_VISIBLE_DEVICES", "1"}, {"WORLD_SIZE", "1"}, {"CROSS_SIZE", "1"}}));
  EXPECT_EQ(outcome(script("CUDA_VISIBLE_DEVICES=0 deepspeed t.py")), "1");
  EXPECT_EQ(outcome(script("CUDA_VISIBLE_DEVICES=0 deepspeed --num_gpus 2 t.py")), "2");
  EXPECT_THAT(outcome(script("deepspeed --num_gpus 1 -e localhost:0 t.py")),
              IsBroken("beside --num_nodes"));
  EXPECT_THAT(outcome(script("srun deepspeed t.py")), IsBroken("deepspeed runs 2 times"));
  EXPECT_THAT(outcome(script("scontrol show hostnames > h\ndeepspeed -H h t.py")),
              IsBroken("Write NAME slots=GPUS"));
  EXPECT_THAT(outcome(script("python hosts.py h\ndeepspeed -H h t.py")),
              IsUnknown("takes its hosts from h"));
}

TEST(Launchers, OneThatIsAskedForItsVersionStartsNothing) {
  EXPECT_EQ(outcome(script("mpirun --version\nsrun -V\ntorchrun --help\nsrun ./t")), "1+1");
}

TEST(Torchrun, TheLargestOfSeveralIsTheTraining) {
  EXPECT_EQ(
      outcome(script(
          "torchrun a.py\ntorchrun --nproc-per-node gpu b.py\ntorchrun --nproc-per-node 1 c.py")),
      "2");
}

TEST(Wrappers, AnArgumentThatNamesALauncherIsNone) {
  EXPECT_THAT(parse_job_file(script("srun ./t --strategy deepspeed --model m.py"), "j").launchers,
              ElementsAre("srun"));
}

TEST(Torchrun, JobsSideBySideAreNotTakenForOne) {
  EXPECT_EQ(outcome(script("for i in 0 1; do CUDA_VISIBLE_DEVICES=$i torchrun --master-port 2950$i "
                           "t.py & done\nwait")),
            "1");
}

TEST(EnvRendezvous, WhatItWouldMissIsWarnedOf) {
  const std::string tasks = "#SBATCH --ntasks-per-node=2\n";
  const std::string address = "export MASTER_ADDR=$(hostname) MASTER_PORT=1234\n";
  for (const auto& [body, code, text] : std::vector<std::array<std::string, 3>>{
           {"MASTER_PORT=1\nsrun python t.py", "not_exported", "j:4: MASTER_PORT is set but not"},
           {"srun bash -c 'RANK=$SLURM_PROCID; python t.py'", "not_exported",
            "RANK is set but not"},
           {"srun bash -c 'RANK=$SLURM_PROCID python t.py'", "not_exported", "MASTER_ADDR is not"},
           {"export LOCAL_RANK=$SLURM_LOCALID\nsrun python t.py", "same_rank",
            "j:4: LOCAL_RANK is 0 in all 4"},
           {"srun python t.py --rank $SLURM_PROCID", "same_rank", "--rank 0"},
           {"export WORLD_SIZE=$SLURM_NNODES\nsrun python t.py", "wrong_world_size", "is 2, but 4"},
           {"srun --gpu-bind=single:1 python t.py", "local_rank_as_device", "cuda:0"}}) {
    EXPECT_THAT(warnings_of(script(tasks + body)), Contains(IsWarning(code, text))) << body;
  }
  for (const std::string& sound :
       {std::string("srun python t.py"), std::string("MASTER_PORT=1\nsrun ./t"),
        address + "export WORLD_SIZE=4\nsrun bash -c 'RANK=$SLURM_PROCID python t.py --rank "
                  "$SLURM_PROCID'"}) {
    EXPECT_THAT(warnings_of(script(tasks + sound)), IsEmpty()) << sound;
  }
}

constexpr const char* kTrainJob = R"(apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: demo}
spec:
  runtimeRef: {name: torch-distributed}
  trainer:
    numNodes: 3
    command: [torchrun, t.py]
    resourcesPerNode: {limits: {nvidia.com/gpu: 2}}
)";

TEST(TrainJob, TheControllerSuppliesTorchrunsOptions) {
  const std::string job = kTrainJob;
  EXPECT_THAT(last_process(job),
              IsSupersetOf(Variables{
                  {"RANK", "5"}, {"GROUP_RANK", "2"}, {"MASTER_ADDR", "demo-node-0-0.demo"}}));
  EXPECT_EQ(outcome(job + "    numProcPerNode: 1\n"), "1+1+1");
  EXPECT_THAT(outcome(job + "    env: [{name: PET_NNODES, value: '2'}]\n"),
              IsBroken("sets PET_NNODES"));
  const std::string own =
      replaced(replaced(job, "torch-distributed", "ours"), "    numNodes: 3\n", "");
  EXPECT_THAT(outcome(own), IsUnknown("Add its document"));
  EXPECT_EQ(outcome(own + "---\nkind: ClusterTrainingRuntime\nmetadata: {name: ours}\nspec: "
                          "{mlPolicy: {numNodes: 2, torch: {}}}\n"),
            "2+2");
}

TEST(JobSet, APodLearnsItsIndexAndRunsAConfigMapsScript) {
  const std::string job = R"(apiVersion: v1
kind: ConfigMap
data:
  go.sh: torchrun --nnodes 2 --nproc-per-node 2 --node-rank $INDEX --master-addr demo-w-0-0.demo t.py
---
kind: JobSet
metadata: {name: demo}
spec:
  replicatedJobs:
  - name: w
    template:
      spec:
        parallelism: 2
        template:
          spec:
            containers:
            - image: i
              command: [bash, /scripts/go.sh]
              env:
              - name: INDEX
                valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
)";
  EXPECT_EQ(outcome(job), "2+2");
  EXPECT_THAT(outcome(replaced(job, "$INDEX", "0")), IsBroken("duplicated"));
  EXPECT_THAT(outcome(replaced(job, "demo-w-0-0", "demo-w-0-1")),
              IsBroken("no agent of node rank 0"));
  const std::string placeholder = replaced(job, "parallelism: 2", "parallelism: ${PODS}");
  EXPECT_THAT(outcome(placeholder), IsUnknown("--set PODS=VALUE"));
  EXPECT_EQ(outcome(placeholder, {.variables = {{"PODS", "2"}}}), "2+2");
}

}  // namespace
}  // namespace lockstep::test
