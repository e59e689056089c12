#include "lockstep/job_files/internal/kubeflow.h"

#include "lockstep/framework/internal/text.h"
#include "lockstep/job_files/internal/refusal.h"
#include "lockstep/job_files/internal/slurm_job.h"

namespace lockstep::test::launchers {
namespace {

using lockstep::internal::counted;

Variables operator_variables(const PyTorchJob& job, int pods, int rank) {
  Variables env = job.elastic.value_or(Variables{});
  env["KUBERNETES_PORT"] = "tcp://127.0.0.1:443";
  env["PYTHONUNBUFFERED"] = "0";
  env.emplace("PET_NPROC_PER_NODE", job.nproc_per_node);
  env.emplace("PET_NNODES", std::to_string(job.elastic ? job.workers.count : pods));
  if (job.elastic) {
    env.emplace("PET_RDZV_BACKEND", "c10d");
    env.emplace("PET_RDZV_ENDPOINT", fmt::format("{}-worker-0:{}", job.name, job.workers.port));
  }
  if (job.master.count > 0) {
    const int per_pod = lockstep::internal::parse_integer(job.nproc_per_node).value_or(1);
    env["MASTER_ADDR"] = env["PET_MASTER_ADDR"] = job.name + "-master-0";
    env["MASTER_PORT"] = env["PET_MASTER_PORT"] = std::to_string(job.master.port);
    env["RANK"] = env["PET_NODE_RANK"] = std::to_string(rank);
    env["WORLD_SIZE"] = std::to_string(int64_t{pods} * per_pod);
  }
  return env;
}

}  // namespace

Launch create_pods(const PyTorchJob& job, const Cluster& cluster) {
  const int pods = job.master.count + job.workers.count;
  if (pods > std::ssize(cluster.nodes)) {
    refuse(job.workers.line, "The job has {}, one for each node, but the cluster has {}.",
           counted(pods, "pod"), counted(std::ssize(cluster.nodes), "node"));
  }
  Launch launch;
  launch.allocated_gpus.resize(cluster.nodes.size());
  for (int pod = 0; pod < pods; ++pod) {
    const bool is_master = pod < job.master.count;
    const Replicas& replicas = is_master ? job.master : job.workers;
    const Node& node = cluster.nodes[pod];
    if (replicas.gpus > node.gpus) {
      refuse(replicas.line, "A pod asks for {}, but {} has {}, so it is never scheduled.",
             counted(*replicas.gpus, "GPU"), node.name, node.gpus);
    }
    launch.allocated_gpus[pod] = consecutive(replicas.gpus.value_or(node.gpus));
    ProcessSpec process{pod, operator_variables(job, pods, pod), launch.allocated_gpus[pod]};
    process.env.insert(replicas.env.begin(), replicas.env.end());
    process.env.insert(cluster.env.begin(), cluster.env.end());
    launch.processes.push_back(std::move(process));
    launch.host_aliases[is_master ? job.name + "-master-0"
                                  : fmt::format("{}-worker-{}", job.name, pod - job.master.count)] =
        pod;
  }
  return launch;
}

std::string substitute(std::string_view text, const Variables& env) {
  constexpr size_t kMaxName = 256;
  constexpr size_t kMaxLength = size_t{1} << 17;  // What Linux allows one argument.
  std::string result;
  while (!text.empty()) {
    size_t used = text.starts_with("$$") ? 2 : 1;
    std::string_view value = text.substr(0, 1);
    const size_t close =
        text.starts_with("$(") ? text.substr(0, kMaxName).find(')') : std::string_view::npos;
    if (close != std::string_view::npos) {
      used = close + 1;
      const auto found = env.find(std::string(text.substr(2, close - 2)));
      value = found != env.end() ? found->second : text.substr(0, used);
    }
    result += value;
    if (result.size() > kMaxLength)
      refuse(0, "A value grows past the limit of {} bytes.", kMaxLength);
    text.remove_prefix(used);
  }
  return result;
}

}  // namespace lockstep::test::launchers
