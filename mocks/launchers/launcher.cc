#include "lockstep/mocks/launchers/launcher.h"

#include <algorithm>

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/kubeflow.h"
#include "lockstep/job_files/internal/lsf.h"
#include "lockstep/job_files/internal/mpirun.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/shell/shell.h"
#include "lockstep/job_files/internal/slurm_job.h"
#include "lockstep/job_files/internal/slurm_options.h"
#include "lockstep/job_files/internal/slurm_step.h"
#include "lockstep/job_files/internal/slurm_time.h"
#include "lockstep/job_files/internal/torchrun.h"
#include "lockstep/job_files/job_file.h"

namespace lockstep::test {
namespace {

using namespace launchers;
using lockstep::internal::counted;

std::vector<ProcessSpec> one_per_node(const Cluster& cluster) {
  std::vector<ProcessSpec> processes;
  processes.reserve(cluster.nodes.size());
  for (int node = 0; node < std::ssize(cluster.nodes); ++node) {
    processes.push_back({.node = node, .env = cluster.env});
  }
  return processes;
}

Launch start(const LocalLauncher& /*local*/, const Cluster& cluster, int /*restart_count*/) {
  Launch launch{.processes = one_per_node(cluster)};
  if (cluster.nodes.size() == 1) return launch;
  for (ProcessSpec& process : launch.processes) {
    process.env["NODE_RANK"] = std::to_string(process.node);
    process.env.emplace("MASTER_ADDR", cluster.nodes.front().name);
  }
  return launch;
}

Launch start(const ManualLauncher& manual, const Cluster& cluster, int /*restart_count*/) {
  if (manual.processes.empty()) refuse(0, "The manual launcher has no processes. List them.");
  Launch launch{.processes = manual.processes};
  for (ProcessSpec& process : launch.processes) {
    if (process.node < 0 || process.node >= std::ssize(cluster.nodes)) {
      refuse(0, "A process is to run on node {}, but the cluster has {}, numbered from 0.",
             process.node, counted(std::ssize(cluster.nodes), "node"));
    }
    process.env.insert(cluster.env.begin(), cluster.env.end());
  }
  return launch;
}

/// A command's options as a shell in `process` would expand them.
Options options_in(const ProcessSpec& process, const Cluster& cluster, const OptionTable& table,
                   const std::string& options) {
  Surroundings world;
  Words words;
  Shell shell(process.env, cluster.nodes[process.node].name, world,
              [&](const ShellCommand& command) {
                words = command.words;
                return unknown(words.front().text);
              });
  std::string line = options;
  std::ranges::replace(line, '\n', ' ');
  shell.run("launcher " + line, 0);
  return table.parse_all(std::span(words).subspan(1));
}

/// Runs torchrun in each process of `launch`, and puts the workers in their place.
void run_torchrun(const std::string& options, const Cluster& cluster, int restart_count,
                  Launch& launch) {
  std::vector<Agent> agents;
  agents.reserve(launch.processes.size());
  for (const ProcessSpec& process : launch.processes) {
    agents.push_back({process, options_in(process, cluster, torchrun_table(), options)});
  }
  fill_in_rendezvous(agents, cluster);
  Remarks unheard;
  launch.processes = start_workers(agents, cluster, launch, restart_count, unheard);
}

Launch start(const SlurmLauncher& slurm, const Cluster& cluster, int restart_count) {
  if (!slurm.script.empty()) {
    if (slurm.torchrun || !slurm.srun)
      refuse(0, "A script decides srun and torchrun itself. Remove them.");
    return read_job_file(slurm.script, {.kind = JobKind::kSbatchScript,
                                        .cluster = cluster,
                                        .sbatch_options = slurm.options,
                                        .job_id = slurm.job_id,
                                        .constrain_devices = slurm.constrain_devices,
                                        .restart_count = restart_count})
        .launch;
  }
  Remarks remarks;
  const SlurmJob job = submit(submission_options(cluster.env, slurm.options), cluster,
                              {slurm.job_id, restart_count, slurm.constrain_devices}, remarks);
  if (!slurm.srun) warn_of_unreachable_signal(job, remarks);
  Launch launch{.processes = slurm.srun ? start_step(job, cluster, {.env = job.batch.env})
                                        : std::vector{job.batch},
                .allocated_gpus = allocated_gpus(job, cluster),
                .warnings = remarks.warnings(),
                .time_limit = read_time_limit(job.options, {.in_step = slurm.srun})};
  // A requeued job starts new agents, which have restarted nothing.
  if (slurm.torchrun) run_torchrun(*slurm.torchrun, cluster, /*restart_count=*/0, launch);
  return launch;
}

Launch start(const TorchrunLauncher& torchrun, const Cluster& cluster, int restart_count) {
  Launch launch{.processes = one_per_node(cluster)};
  run_torchrun(torchrun.options, cluster, restart_count, launch);
  return launch;
}

Launch start(const KubeflowLauncher& kubeflow, const Cluster& cluster, int restart_count) {
  if (!kubeflow.manifest.empty()) {
    if (kubeflow.workers || kubeflow.torchrun)
      refuse(0, "A manifest decides workers and torchrun itself. Remove them.");
    return read_job_file(
               kubeflow.manifest,
               {.kind = JobKind::kPyTorchJob, .cluster = cluster, .restart_count = restart_count})
        .launch;
  }
  const int workers = kubeflow.workers.value_or(static_cast<int>(cluster.nodes.size()) - 1);
  if (workers < 0 || workers >= kMaxProcesses) {
    refuse(0, "workers={} must be from 0 to {}.", workers, kMaxProcesses - 1);
  }
  Launch launch =
      schedule(pods_of({.master = {.count = 1}, .workers = {.count = workers}}), cluster);
  if (kubeflow.torchrun) run_torchrun(*kubeflow.torchrun, cluster, restart_count, launch);
  return launch;
}

Launch start(const MpiLauncher& mpi, const Cluster& cluster, int /*restart_count*/) {
  const ProcessSpec mpirun{.env = cluster.env};
  return {.processes = start_ranks(
              {options_in(mpirun, cluster, mpirun_table(), mpi.options), mpirun}, cluster)};
}

Launch start(const LsfLauncher& lsf, const Cluster& cluster, int /*restart_count*/) {
  if (lsf.tasks_per_node && *lsf.tasks_per_node < 1) {
    refuse(0, "tasks_per_node={} must be 1 or more.", *lsf.tasks_per_node);
  }
  const auto tasks_on = [&](const Node& node) {
    return lsf.tasks_per_node.value_or(std::max(node.gpus, 1));
  };
  int64_t size = 0;
  for (const Node& node : cluster.nodes) size += tasks_on(node);
  if (size > kMaxProcesses)
    refuse(0, "jsrun would start {} tasks, above the limit of {}.", size, kMaxProcesses);

  const std::string rank_file = "/lsf/1000.hostfile";
  Launch launch{.files = {{rank_file, "launch\n"}}};
  for (ProcessSpec& task : one_per_node(cluster)) {
    const Node& node = cluster.nodes[task.node];
    launch.allocated_gpus.push_back(consecutive(node.gpus));
    task.env["LSB_JOBID"] = "1000";
    task.env["LSB_DJOB_RANKFILE"] = rank_file;
    for (int local_rank = 0; local_rank < tasks_on(node); ++local_rank) {
      launch.processes.push_back(task);
      launch.files[rank_file] += node.name + "\n";
    }
  }
  number_jsrun_tasks(launch.processes);
  return launch;
}

}  // namespace

Launch launch(const Launcher& launcher, const Cluster& cluster, int restart_count) {
  if (cluster.nodes.empty()) launchers::refuse(0, "The cluster has no nodes.");
  return std::visit([&](const auto& kind) { return start(kind, cluster, restart_count); },
                    launcher);
}

}  // namespace lockstep::test
