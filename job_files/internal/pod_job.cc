#include "lockstep/job_files/internal/pod_job.h"

#include <algorithm>

#include "lockstep/job_files/internal/json_escapes.h"
#include "lockstep/job_files/internal/manifest.h"
#include "lockstep/job_files/internal/training.h"

namespace lockstep::test::launchers {
namespace {

Cluster cluster_for(const std::vector<Pod>& pods) {
  Cluster cluster;
  int64_t total = 0;
  for (const Pod& pod : pods) {
    const int gpus = pod.gpus.value_or(0);
    total += gpus;
    if (total > kMaxProcesses || gpus > kMaxGpusPerNode) {
      cannot_tell(pod.line, "The job is above the limit of {} GPUs, or of {} in a pod.",
                  kMaxProcesses, kMaxGpusPerNode);
    }
    cluster.nodes.push_back({pod.name, gpus});
  }
  return cluster;
}

/// Pods whose program gets no rank, from the controller or from a launcher.
void check_ranks(const Start& training, const JobFile& job, int line, Remarks& remarks) {
  const size_t pods = job.launch.processes.size();
  const Variables& env = job.launch.processes.front().env;
  if (training.by_agents || training.by_launcher() || pods == 1 || env.contains("RANK")) return;
  if (job.kind == JobKind::kPyTorchJob && job.program_kind != ProgramKind::kOther) {
    refuse(line,
           "Without a Master the operator sets no RANK or WORLD_SIZE, so each of the {} Workers "
           "would train alone. Add a Master, or run torchrun under an elasticPolicy.",
           pods);
  }
  remarks.leave_open(line,
                     fmt::format("The {} pods get no RANK, so they form one job only if {} sees to "
                                 "it. If it runs torchrun, write that as the command.",
                                 pods, job.program));
}

}  // namespace

JobFile read_pod_job(const std::string& text, const JobFileOptions& settings, Surroundings& world) {
  if (!settings.sbatch_options.empty() || !settings.arguments.empty()) {
    cannot_tell(0, "This is a manifest, so it takes neither sbatch's options nor arguments.");
  }
  Manifest manifest = read_manifest(join_surrogates(text), world);
  if (settings.gpus_per_node &&
      std::ranges::none_of(manifest.pods, [](const Pod& pod) { return pod.gpus > 0; })) {
    for (Pod& pod : manifest.pods) pod.gpus = settings.gpus_per_node;
  }
  Allocation allocation{.cluster =
                            settings.cluster ? *settings.cluster : cluster_for(manifest.pods)};
  allocation.launch = schedule(manifest.pods, allocation.cluster);

  Tracer tracer(allocation, world);
  for (ProcessSpec& process : allocation.launch.processes) {
    for (const auto& [name, value] : world.given) process.env[name] = value;
    Words command = manifest.pods[process.node].command;
    for (Word& word : command) word.text = substitute(word.text, process.env);
    tracer.run_beside_others(command, process);
  }
  JobFile job{.kind = manifest.kind == "PyTorchJob" ? JobKind::kPyTorchJob
                      : manifest.kind == "JobSet"   ? JobKind::kJobSet
                                                    : JobKind::kTrainJob,
              .cluster = allocation.cluster,
              .launch = allocation.launch,
              .doubt = manifest.doubt};
  const Start& training = launch_training(tracer, settings.restart_count, world, job);
  check_ranks(training, job, manifest.pods.back().line, world.remarks);
  return job;
}

}  // namespace lockstep::test::launchers
