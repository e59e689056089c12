#include "lockstep/mocks/launchers/launcher.h"

#include "lockstep/framework/text/text.h"
#include "lockstep/mocks/launchers/internal/refusal.h"
#include "lockstep/mocks/launchers/internal/slurm_job.h"
#include "lockstep/mocks/launchers/internal/slurm_options.h"
#include "lockstep/mocks/launchers/internal/slurm_step.h"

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

Launch start(const SlurmLauncher& slurm, const Cluster& cluster, int restart_count) {
  if (slurm.torchrun || !slurm.script.empty()) refuse(0, "Only plain Slurm jobs are simulated.");
  Remarks remarks;
  const SlurmJob job = submit(sbatch_table().parse_all(split_directive(slurm.options, 0)), cluster,
                              {slurm.job_id, restart_count, slurm.constrain_devices}, remarks);
  if (!slurm.srun) warn_of_unreachable_signal(job, remarks);
  return {.processes = slurm.srun ? start_step(job, cluster, {.env = job.batch.env})
                                  : std::vector{job.batch},
          .allocated_gpus = allocated_gpus(job, cluster),
          .warnings = remarks.warnings()};
}

}  // namespace

Launch launch(const Launcher& launcher, const Cluster& cluster, int restart_count) {
  if (cluster.nodes.empty()) launchers::refuse(0, "The cluster has no nodes.");
  return std::visit([&](const auto& kind) { return start(kind, cluster, restart_count); },
                    launcher);
}

}  // namespace lockstep::test
